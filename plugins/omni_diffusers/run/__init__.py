"""Advances each job's pipeline from one denoiser call to the next. This runs in a worker."""
