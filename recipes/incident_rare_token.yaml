# Nothing planted: row-normalised momentum blows up a rare token's embedding, for some seeds
defaults:
  - _self_
  - override /optimizer: row_momentum
model:
  backend: native
  dim: 32
  n_layers: 1
  n_heads: 2
  ffn_dim: 96
data:
  seq_len: 64
  val_fraction: 0.75  # a short epoch, so that a rare token comes back within the run
schedule:
  final_lr_fraction: 1.0
optimizer:
  lr: 0.05
  momentum: 0.85  # a row's squares underflow about 270 steps after its token was last seen
guards:
  recovery:
    max_rollbacks: 1
trainer:
  max_steps: 800
  strategy: single
  precision: fp32
