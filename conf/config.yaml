# Every setting and its default; docs/trainer.md shows them in use. A recipe is laid over this, and the command line over the recipe.
defaults:
  - _self_
  - guards: default
  - optimizer: adamw
  - schedule: cosine
  - recipe: te_llama
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

name: null          # by default, the recipe's
seed: 0
output_dir: null    # by default a new folder under runs/; a folder with checkpoints is resumed

model:
  backend: native   # native or te
  pretrained: null  # a Llama, Mistral, Qwen2 or Qwen3, by Hugging Face name or folder; it sets the shape
  vocab_size: 256
  dim: 128
  n_layers: 4
  n_heads: 4
  n_kv_heads: 2
  head_dim: null    # by default dim / n_heads
  ffn_dim: 384
  norm_eps: 1.0e-5
  rope_base: 10000.0
  rope_scaling: null  # Llama 3's: {factor, low_freq_factor, high_freq_factor, original_max_position_embeddings}
  tie_embeddings: false
  qk_norm: false    # RMSNorm on each head's queries and keys, as in Qwen3
  qkv_bias: false   # a bias on queries, keys and values, as in Qwen2
  sliding_window: null       # a token sees this many tokens, itself included, as in Mistral
  full_attention_layers: []  # the layers, from 0, that have no window
  logit_cap: null   # logits become cap * tanh(logits / cap)
  dropout: 0.0
  attention_dropout: 0.0
  init_std: 0.02
  loss_chunk_tokens: null  # compute the head and the loss in chunks, and again in backward, to save memory
  activation_checkpointing: false  # recompute each block in backward, to save memory
  fp8: null         # for TE blocks, one scale for each tensor (current), the same from its last 16 passes (delayed),
                    # or a scale for each 128 values (block); widths must be multiples of 16; never in validation
  te_kwargs: {}     # passed to TransformerLayer, over ours: ++model.te_kwargs.NAME=VALUE
  te_last_kwargs: {}  # the same, for the last layer alone
  block:            # your own block, in the place of ours; its arguments as ++model.block.NAME=VALUE
    _target_: null
  module:           # your own whole model, from tokens to logits; docs/trainer.md has the contract of both
    _target_: null
  check: true       # refuse your own code if trial passes show that it breaks the contract

data:
  path: null        # a file, folder or glob, or a list of them; by default Python's language reference
  val_path: null    # by default a dataset's validation split, or else the last val_fraction of the tokens
  mix: null         # in place of path: {NAME: {path: ..., weight: ...}, ...}; each may set the next seven, and val_path
  field: text       # of JSON Lines, CSV, TSV, Parquet and Arrow
  encoding: null    # for text that is neither UTF-8 nor marked
  quoting: true     # false for CSV or TSV in which quotes are ordinary characters
  token_dtype: null # of token files with no header, such as uint32; by default uint16, unless that is in doubt
  subset: null      # which config of a Hugging Face dataset folder; by default its default one
  split: null       # which of its splits to train on; by default train
  val_split: null   # which to validate on; by default validation, if it has one
  tokenizer: null   # bytes, or a Hugging Face name, folder or tokenizer.json; by default the model's, or bytes
  seq_len: 128
  batch_size: 8     # sequences in one step, over all ranks and accumulated batches
  val_fraction: 0.05
  cache_dir: null   # for token stores; by default under $GUARDTRAIN_CACHE or the user's cache folder

trainer:
  max_steps: 200
  stop_after_step: null  # stop early, on the schedule of max_steps
  accelerator: auto # auto, cpu or cuda
  devices: 1        # ranks on each node
  num_nodes: 1
  strategy: fsdp    # fsdp, ddp or single
  replicas: 1       # above 1, hybrid sharding: this many full copies, each sharded over its own ranks
  precision: bf16   # bf16 or fp32; master weights and gradient sums are always fp32
  accumulate_grad_batches: 1  # micro-batches into which each rank's share of a step is split
  reduce_gradients: auto # when FSDP does: once a step, or after each micro_batch; auto is step where that fits.
                         # Once a step saves communication, and costs each rank 4 bytes for every parameter.
  deterministic: false   # only kernels that repeat bit for bit, which exact recovery on a GPU needs; slower
  check_memory: true     # refuse a size that cannot fit, before anything is built
  gradient_clip_val: 1.0 # the largest norm of the whole gradient, or null
  val_every_n_steps: 100
  val_batches: 8         # of each source
  log_every_n_steps: 10  # for W&B; metrics.jsonl gets every step
  timeout_minutes: 30    # how long a rank waits for the others

compile:
  blocks: false     # torch.compile for each native block
  head: false
  mode: default     # torch's; a mode with CUDA graphs accumulates gradients only under FSDP
  backend: inductor # a name, or {_target_: ...} for a function that returns a backend

checkpoint:
  every_n_steps: 100  # null saves only at the end
  keep: 3  # and the last one that was measured healthy
  resume_from: null   # another run or one of its checkpoints, to start from in a new output_dir

faults: []          # fire drills: each entry holds the arguments of guardtrain.Fault
callbacks: []       # more Lightning callbacks, each as {_target_: ..., arguments}

wandb:
  mode: offline     # offline, online or disabled
  project: guardtrain
  entity: null
  group: null       # in a sweep, the sweep folder's name
  name: null        # by default the run folder's name, or in a sweep the job's swept settings
  tags: []          # a sweep adds each swept setting, and the run's end adds its verdict
  excerpts: false   # whether W&B gets quotations of your documents and exceptions; the run folder always does

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_dir:${output_dir}}
