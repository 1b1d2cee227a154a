"""Finds where a failed step's bad values began, and why.

guard.py     `Diagnosis`, which the core calls, and its experiments
hooks.py     takes each block's norms in every pass; `readings.py` finds the first bad one
tracing.py   follows a rerun operation by operation
bundles.py   saves the step for a replay
"""
