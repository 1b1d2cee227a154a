"""The guards, one in each file or package. They know no framework: `loops/callbacks.py` has their shells."""
