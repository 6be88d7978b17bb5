"""Takes tokens through a language model: the decoders, merged layers and graphs. It runs in a worker."""
