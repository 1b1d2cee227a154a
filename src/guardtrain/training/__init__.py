"""The Llama trainer: typed config, LightningModule, sharding, checkpoints and the run."""
