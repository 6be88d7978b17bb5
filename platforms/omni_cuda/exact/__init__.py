"""CUDA's kernels for `bit_exact`. docs/bit-exact-definition.md defines what each must give.

Only `kernel_set` can be imported where there is no Triton.
"""
