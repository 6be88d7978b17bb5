"""Intercepts torch ops, and computes beside a device that is not trusted. It runs in the worker."""
