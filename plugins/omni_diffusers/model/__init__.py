"""Loads a pipeline and works with its components. This runs beside the engine, without weights, and in a worker."""
