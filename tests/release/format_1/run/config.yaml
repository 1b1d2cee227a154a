format_version: 1
name: native_llama
seed: 0
output_dir: run
model:
  backend: native
  pretrained: null
  vocab_size: 256
  dim: 8
  n_layers: 1
  n_heads: 2
  n_kv_heads: 1
  head_dim: null
  ffn_dim: 8
  norm_eps: 1.0e-05
  rope_base: 10000.0
  rope_scaling: null
  tie_embeddings: false
  qk_norm: false
  logit_cap: null
  dropout: 0.0
  attention_dropout: 0.0
  init_std: 0.02
  loss_chunk_tokens: null
  activation_checkpointing: false
  fp8: null
  te_kwargs: {}
data:
  path: text.txt
  val_path: null
  field: text
  encoding: null
  tokenizer: null
  seq_len: 8
  batch_size: 2
  val_fraction: 0.05
  cache_dir: store
trainer:
  max_steps: 8
  stop_after_step: 3
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: fsdp
  replicas: 1
  precision: fp32
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  val_every_n_steps: 100
  val_batches: 1
  log_every_n_steps: 10
  timeout_minutes: 30.0
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  fused: true
schedule:
  warmup_fraction: 0.1
  final_lr_fraction: 0.1
compile:
  blocks: false
  head: false
  mode: default
  backend: inductor
checkpoint:
  every_n_steps: 100
  keep: 3
  resume_from: null
guards:
  enabled: true
  recovery:
    replay: true
    window: 300
    max_retries: 60
    max_skips: 30
    max_rollbacks: 5
    skips_in_a_row: 3
    snapshot_every_n_steps: 20
    snapshot_budget_gb: null
  blowup:
    enabled: true
    limit: 1000000000000.0
    growth: 100.0
  spike:
    enabled: true
    loss_rise: 0.5
    grad_norm_rise: 24.0
    spreads: 6.0
    window: 100
    warmup: 20
  diagnosis:
    enabled: true
    max_investigations: 5
    bundle_budget_gb: 2.0
    upload_bundles: false
  validation:
    enabled: true
  drift:
    enabled: true
    every_n_steps: 50
    attention_logit: 100.0
    lost_updates: 0.5
    range_share: 0.25
    max_elements: 2147483648
  probe:
    enabled: true
    reference: native
    every_n_steps: 200
    from_step: 0
    device: null
    threshold: 16.0
    fp32_every_probe: false
    matmul: null
    memory_budget_gb: 2.0
    halt: false
  extra: []
faults:
- target: weight
  where: blocks.0
  step: 2
callbacks: []
wandb:
  mode: disabled
  project: guardtrain
  entity: null
  group: null
