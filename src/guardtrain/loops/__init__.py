"""The adapters, which put the core under each kind of training loop.

script/            `attach`, for a loop that stays as it is; the others fall back on it where they see no steps
everywhere.py      what `guardtrain run` does in each Python process
plain.py           `GuardedLoop`, also for Fabric; `plain_checkpoints.py` saves its halt, and
                   `plain_mistakes.py` refuses what would train wrongly in silence
huggingface.py     `guard_hf_trainer`; `huggingface_checkpoints.py` has its checkpoints, and `trl_logs.py` takes a
                   failed pass out of TRL's logs
lightning.py       the callback that Lightning's hooks reach; `lightning_loop.py` is the adapter, with
                   `lightning_logs.py`, `lightning_checkpoints.py` and `requeue.py` as its helpers
callbacks.py       the public guards, as Lightning callbacks, and `default_guards`
session.py         what all adapters share: it builds the engine, and holds the state for checkpoints
replay.py          runs an incident's bundle
"""
