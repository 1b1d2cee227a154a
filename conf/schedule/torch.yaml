# Any torch scheduler, stepped once a step. Add its arguments as ++schedule.NAME=VALUE.
# An argument may have a _target_ of its own, and for a function also _partial_: true.
# It sees only optimizer.lr. A group with another rate keeps its ratio to that one.
defaults: [constant, _self_]
_target_: null
warmup_fraction: 0.0  # the scheduler's rate is multiplied by this warm-up
