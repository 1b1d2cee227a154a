"""The adapters, which put the core under each kind of training loop.

plain.py           `GuardedLoop`, also for Fabric; `plain_checkpoints.py` saves its halt
huggingface.py     `guard_hf_trainer`
lightning.py       the callback that Lightning's hooks reach; `lightning_loop.py` is the adapter, with
                   `lightning_logs.py`, `lightning_checkpoints.py` and `requeue.py` as its helpers
callbacks.py       the public guards, as Lightning callbacks, and `default_guards`
session.py         what all adapters share: it builds the engine, and holds the state for checkpoints
replay.py          runs an incident's bundle
"""
