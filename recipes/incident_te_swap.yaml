# TransformerEngine#953: a swap to TE that keeps TE's defaults and adds output_layernorm
defaults: [te_llama, _self_]
optimizer:
  lr: 0.02  # native trains at this rate, and the swap does not
data:
  seq_len: 64
model:
  dim: 64
  ffn_dim: 176
  te_kwargs:
    hidden_dropout: 0.1     # the report leaves both dropouts at TE's default
    attention_dropout: 0.1
  te_last_kwargs:
    output_layernorm: true  # the lead from the thread
guards:
  probe:
    halt: true
trainer:
  max_steps: 300
