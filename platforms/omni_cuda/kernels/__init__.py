"""Triton kernels, and the torch ops that launch them. Only `ops` is imported by the rest of the platform."""

# Of every launch. Fused multiply-adds are Triton's default up to 3.9, which warns that this will change.
OPTIONS = {"enable_fp_fusion": True}
