# The arguments of each guard, which docs/options.md explains. scripts/options.py writes this file from the classes.
# probe.reference is native, te, or your own block as {_target_: ...}. It runs uncompiled and without FP8.
enabled: true
extra: []  # your own detectors, each as {_target_: ..., arguments}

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
  enabled: false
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
