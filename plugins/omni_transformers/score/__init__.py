"""Classifiers and rerankers. The preparer runs beside the engine, and the runner in a worker."""
