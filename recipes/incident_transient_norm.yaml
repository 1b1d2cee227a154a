# nanoGPT#217: a norm that now and then gives -inf, and is fine when looked at again
model:
  backend: native
faults:
  - {target: activation, kind: -inf, where: blocks.2.mlp.norm, probability: 0.02}
trainer:
  max_steps: 300
