# A linear warm-up, then a cosine decay to trainer.max_steps.
shape: cosine
warmup_fraction: 0.1    # of trainer.max_steps
final_lr_fraction: 0.1  # of optimizer.lr
