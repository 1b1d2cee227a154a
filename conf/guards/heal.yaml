# The default guards, and remedies before a halt. docs/guards.md explains them.
defaults:
  - default
  - _self_

remedies:
  enabled: true
