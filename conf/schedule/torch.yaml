# Any torch scheduler, stepped once a step. Add its arguments as ++schedule.NAME=VALUE.
_target_: null
shape: constant
warmup_fraction: 0.0  # the scheduler's rate is multiplied by this warm-up
