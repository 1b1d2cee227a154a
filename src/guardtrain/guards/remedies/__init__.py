"""The rung before a halt. `guard.py` leads; each remedy is one class, and `catalogue.py` lists them."""
