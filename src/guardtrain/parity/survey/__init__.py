"""Learns by experiment which weight of a transformer block is which, and what function the block is.

It never reads a name or an attribute, so a TE layer and a user's own block are surveyed alike. Two layouts
give a mapping of weights, and two forms give the settings that differ.
"""
