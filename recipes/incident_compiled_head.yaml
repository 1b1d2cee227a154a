# pytorch#171389: a compiled head whose matmul writes nothing once its element count wraps
model:
  backend: native
  qk_norm: true
  logit_cap: 15.0
trainer:
  max_steps: 100
compile:
  head: true
  backend:
    _target_: guardtrain.faults.standins.wrapping_matmul_backend
    limit: 262144  # 8 x 128 x 256 logits, as the report's 32 x 2048 x 65536 are 2**32
    garbage: nan   # or a finite size, such as 3.0
guards:
  probe:
    halt: true
