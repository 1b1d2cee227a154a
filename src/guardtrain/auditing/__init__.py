"""The audit: experiments on one step, before the run. `run.py` lists the checks, and `subject.py` runs the step."""
