"""The interfaces of a platform's optional kernels, and the trials that each must pass."""
