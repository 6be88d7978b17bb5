"""Samples tokens from logits, on the device, for language and speech models. It runs in a worker."""
