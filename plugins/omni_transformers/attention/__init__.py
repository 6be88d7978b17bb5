"""Attention over sequences that are packed into one row, and its KV cache. It runs in a worker."""
