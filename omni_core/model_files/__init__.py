"""Finds, measures and reads the files of a model, in a folder or on the hub."""
