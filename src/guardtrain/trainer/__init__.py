"""The Llama trainer. Start at `run.py`, which puts one rank's training together.

- Before the workers start, without torch: `config`, `data_config`, `defaults`, `job`, `sources`, `memory`.
- What trains: `module`, or `own_code` and its `contract`, with `optimizer`, `schedule`, `loader` and `parallel`.
- Its parts: `models` and `data`.
- The callbacks: `guarding`, `clipping`, `documents`, `pacing` and `checkpointer`.
- After a run: `export` and `replay`.
"""
