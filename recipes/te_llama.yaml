# The same Llama with Transformer Engine blocks, probed against native on every step
model:
  backend: te
guards:
  probe:
    every_n_steps: 1
