"""Speculative decoding: several tokens are guessed, and one pass through the model checks them all."""
