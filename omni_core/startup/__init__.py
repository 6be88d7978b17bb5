"""Finds the plugins, reads the settings and loads a model. This runs once, when an engine is built."""
