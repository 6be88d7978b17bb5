"""Triton kernels, and the torch ops that launch them. Only `ops` is imported by the rest of the platform."""
