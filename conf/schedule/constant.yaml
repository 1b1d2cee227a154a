# A linear warm-up, then optimizer.lr to the end.
defaults: [cosine, _self_]
shape: constant
