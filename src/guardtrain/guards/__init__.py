"""The public guards, one in each file or package. `base.py` makes them Lightning callbacks as well as watchers."""
