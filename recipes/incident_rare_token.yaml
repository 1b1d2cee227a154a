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
trainer:
  max_steps: 600
  strategy: single
  precision: fp32
