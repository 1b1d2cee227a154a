"""One Llama, with native or Transformer Engine blocks."""
