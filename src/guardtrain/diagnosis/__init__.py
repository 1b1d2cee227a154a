"""Where bad numbers were born, and why. `guard.py` puts together hooks on blocks, a tracer and bundles."""
