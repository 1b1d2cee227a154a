"""Reads finished or running runs, and says what happened. None of it needs torch.

- One run: `run` reads its folder.
- Several runs: `comparison`, built from `origin`, `design`, `groups` and `partings`, and shown in `tables`.
- Anybody's log: `log_files` and `log_console` read it into a `log_table`, by the names that `log_columns` knows.
  `log` makes curves of that, with `log_steps`. `spans` tests each curve, and `scan` joins what they find.
- Output: `pages` writes HTML with `figures` and `comparison_figures`, and `workspace` sets W&B up. `wording` writes
  numbers and lists.
"""
