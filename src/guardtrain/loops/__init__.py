"""Adapters that put the engine under Lightning, a plain loop and Hugging Face's Trainer."""
