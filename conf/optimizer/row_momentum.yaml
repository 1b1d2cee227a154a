# Blows up on rare tokens unless eps is above 0: see the recipe incident_rare_token.
_target_: guardtrain.faults.row_momentum.RowMomentum
lr: 0.01
momentum: 0.9
eps: 0.0
