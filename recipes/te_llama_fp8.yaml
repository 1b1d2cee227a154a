# te_llama with FP8 matmuls; for other scaling, set model.fp8=delayed or block
defaults: [te_llama, _self_]
model:
  fp8: current
