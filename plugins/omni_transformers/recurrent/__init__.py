"""Recurrent and convolution layers on the packed path. Each sequence has a state for them, beside its pages."""
