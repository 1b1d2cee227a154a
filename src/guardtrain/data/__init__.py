"""Readers, tokenisers, the token store and batches by cursor."""
