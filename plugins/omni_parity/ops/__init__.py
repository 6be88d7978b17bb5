"""Intercepts single torch ops, to check, perturb or move them to the host. It runs in the worker."""
