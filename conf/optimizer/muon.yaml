# torch's Muon for the matrices of the blocks, and AdamW for the other weights.
# A fused weight counts as one matrix. Under FSDP, Muon runs on the shards, so its rounding depends on their number.
defaults: [adamw, _self_]
matrices:  # takes lr and weight_decay from AdamW's, unless they are set here
  _target_: torch.optim.Muon
  momentum: 0.95
  nesterov: true
  adjust_lr_fn: match_rms_adamw  # updates of AdamW's size, so that one rate suits both
