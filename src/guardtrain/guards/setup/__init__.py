"""Mistakes that do harm with no NaN. `guard.py` says when each check looks, and the other files hold the checks."""
