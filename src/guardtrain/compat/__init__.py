"""Every private name of another library that guardtrain uses, behind a small function of our own.

Such names may move in any release. `tests/test_compat.py` looks each one up, and says which has moved. It
also keeps private names out of the rest of the source. The exception is `te_reference`, whose whole job is to
stand in for a private part of Transformer Engine.
"""
