format_version: 1
name: incident_bf16_cast
seed: 0
output_dir: trainer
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
  qkv_bias: false
  sliding_window: null
  full_attention_layers: []
  logit_cap: null
  dropout: 0.0
  attention_dropout: 0.0
  init_std: 0.02
  loss_chunk_tokens: null
  activation_checkpointing: false
  fp8: null
  te_kwargs: {}
  block:
    _target_: null
  module:
    _target_: null
  check: true
data:
  path: text.txt
  val_path: null
  field: text
  encoding: null
  quoting: true
  token_dtype: null
  subset: null
  split: null
  val_split: null
  mix: null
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
  precision: bf16
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  val_every_n_steps: 100
  val_batches: 1
  log_every_n_steps: 10
  timeout_minutes: 30.0
  reduce_gradients: auto
  deterministic: false
  check_memory: true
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
  shape: cosine
  warmup_fraction: 0.1
  decay_fraction: 0.2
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
    limit: null
    growth: null
  spike:
    enabled: true
    loss_rise: 0.08
    grad_norm_rise: 24.0
    spreads: 12.0
    window: 50
    warmup: 20
    skip: false
  regression:
    rise: 0.15
    window: 20
    roll_back: true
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
    update_growth: 10.0
    range_share: 0.25
    max_elements: 2147483648
  setup:
    enabled: true
    ignore: []
  remedies:
    enabled: true
    max_remedies: 8
    probation: 100
    reach: 100
    attention_logit: 100.0
    exclude: []
    start_with: []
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
- target: activation
  where: blocks.0
  step: 2
  until: 2
  lasting: true
callbacks:
- _target_: guardtrain.faults.standins.BadConversionIn
  where: blocks.0.attention.norm
wandb:
  mode: disabled
  project: guardtrain
  entity: null
  group: null
  excerpts: false
