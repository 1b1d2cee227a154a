# A linear warm-up, then optimizer.lr to the end.
shape: constant
warmup_fraction: 0.1
