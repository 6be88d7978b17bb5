"""Checkpoints that are stored quantised. Their weights become `QuantizedWeight`s with the very same values."""
