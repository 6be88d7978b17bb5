"""Sends the denoiser calls of several jobs through one forward pass. This runs in a worker."""
