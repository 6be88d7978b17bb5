"""Compares the weights, configs, settings, transforms and versions of two sides. It runs beside the engine."""
