"""Finds, measures and reads the files of a model, in a folder or on the hub. It runs beside the engine and in workers.

`hub.py` lists and fetches files, and `weights.py` says which of them are the weights. The other modules build on those.
"""
