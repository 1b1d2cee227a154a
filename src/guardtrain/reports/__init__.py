"""Reads finished or running runs, and says what happened. None of it needs torch.

- One run: `run` reads its folder.
- Several runs: `comparison`, built from `origin`, `design`, `groups` and `partings`, and shown in `tables`.
- Anybody's log: `log_files`, `log_columns` and `log` read it, and `stretches` and `scan` judge it.
- Output: `pages` writes HTML with `figures` and `comparison_figures`, and `workspace` sets W&B up.
"""
