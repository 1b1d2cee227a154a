# A small Llama with native PyTorch blocks, under FSDP bf16
model:
  backend: native
