"""Finds, checks and loads a model's files. The engine reads configs and tokenizers, and a worker the weights."""
