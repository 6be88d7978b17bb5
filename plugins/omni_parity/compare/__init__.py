"""Compares a candidate with a recording, and decides on causes and a verdict. It runs beside the engine."""
