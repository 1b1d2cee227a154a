"""The step that all guards share, in `step.py`, and its parts. It knows no training framework."""
