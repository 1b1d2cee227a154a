# The other keys are the target's arguments. Norm gains and biases get no weight decay.
# Other settings for some weights: '++optimizer.groups.NAME={match: PATTERN, lr: ...}'
# In several groups, the later one's arguments win, and each lr_scale multiplies.
_target_: torch.optim.AdamW
lr: 3.0e-3
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.1
fused: true
