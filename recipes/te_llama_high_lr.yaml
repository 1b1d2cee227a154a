# Nothing planted: at a high learning rate, TE and native part in mid-run
defaults: [te_llama, _self_]
model:
  dim: 64
  n_layers: 2
  ffn_dim: 176
data:
  seq_len: 64
optimizer:
  lr: 0.1
  weight_decay: 0.0
schedule:
  final_lr_fraction: 1.0
trainer:
  max_steps: 300
