"""The paged KV cache of a language model. It runs in a worker."""
