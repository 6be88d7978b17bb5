"""Turns sampled tokens into a reply's text and logprobs. It runs in a worker."""
