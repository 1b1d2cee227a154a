"""Planted faults, for fire drills. No guard imports this package: they see only tensors."""
