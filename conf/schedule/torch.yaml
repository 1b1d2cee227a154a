# Any torch scheduler, stepped once a step. Add its arguments as ++schedule.NAME=VALUE.
defaults: [constant, _self_]
_target_: null
warmup_fraction: 0.0  # the scheduler's rate is multiplied by this warm-up
