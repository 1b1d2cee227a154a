"""Finding where bad numbers were born: hooks on blocks, and a tracer for single operations."""
