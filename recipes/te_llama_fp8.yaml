# te_llama with FP8 matmuls; for delayed scaling, set model.fp8=delayed
defaults: [te_llama, _self_]
model:
  fp8: current
