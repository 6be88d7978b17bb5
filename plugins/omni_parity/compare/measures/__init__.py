"""Measures how far apart the steps and the outputs of two runs are. It runs beside the engine."""
