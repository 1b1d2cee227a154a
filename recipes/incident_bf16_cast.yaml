# llm.c#4: a bad bf16 conversion makes the validation loss NaN before any update
model:
  backend: native
trainer:
  max_steps: 100
callbacks:
  - {_target_: guardtrain.faults.standins.BadConversionIn, where: blocks.0.attention.norm}
