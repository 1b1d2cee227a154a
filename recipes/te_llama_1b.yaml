# The shape of Llama 3.2 1B with TE blocks, for GPUs; set data.path and trainer.devices
model:
  backend: te
  vocab_size: 49152
  dim: 2048
  n_layers: 16
  n_heads: 32
  n_kv_heads: 8
  ffn_dim: 8192
  rope_base: 500000.0
  tie_embeddings: true
data:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 2048
  batch_size: 128
  val_fraction: 0.005
trainer:
  accelerator: cuda
  max_steps: 20000
  accumulate_grad_batches: 16
  val_every_n_steps: 1000
optimizer:
  lr: 4.0e-4
schedule:
  warmup_fraction: 0.05
checkpoint:
  every_n_steps: 1000
guards:
  diagnosis:
    bundle_budget_gb: 20.0
