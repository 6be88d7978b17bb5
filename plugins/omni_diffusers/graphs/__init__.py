"""Runs denoiser calls as device graphs."""
