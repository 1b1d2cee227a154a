# A linear warm-up, then a linear decay to trainer.max_steps.
defaults: [cosine, _self_]
shape: linear
