# Metrics are still logged. Nothing is checked, and nothing is done.
defaults:
  - default
  - _self_

enabled: false
