# Fine-tunes SmolLM2-135M with TE blocks; downloads 270 MB
model:
  backend: te
  pretrained: HuggingFaceTB/SmolLM2-135M
  loss_chunk_tokens: 256
data:
  seq_len: 256
  batch_size: 2
trainer:
  max_steps: 40
  val_every_n_steps: 10
  val_batches: 4
optimizer:
  lr: 1.0e-4
checkpoint:
  keep: 1
