"""Makes a decoding step fast: merged linear layers, compiled blocks and graphs. It runs in a worker."""
