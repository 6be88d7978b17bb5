"""Checks single ops by repeating them on the host, and describes what is wrong with them. It runs in the worker."""
