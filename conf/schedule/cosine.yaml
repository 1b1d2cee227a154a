# A linear warm-up, then a cosine decay to trainer.max_steps. Every schedule has these keys, so that a sweep can set them.
shape: cosine
warmup_fraction: 0.1    # of trainer.max_steps
decay_fraction: 0.2     # of trainer.max_steps; only for wsd
final_lr_fraction: 0.1  # of optimizer.lr; not for constant or torch
