# A linear warm-up, a stable phase, and a linear decay to trainer.max_steps.
defaults: [cosine, _self_]
shape: wsd
