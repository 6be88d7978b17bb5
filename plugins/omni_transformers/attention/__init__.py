"""Attention over sequences that are packed into one row. It runs in a worker."""
