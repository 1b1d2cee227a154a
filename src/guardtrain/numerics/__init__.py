"""Helpers on plain torch and plain numbers: norms, shards, blocks, buffers, random streams and tests of a curve."""
