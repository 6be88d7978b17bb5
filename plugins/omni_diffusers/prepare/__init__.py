"""Validates a request against a pipeline that has no weights. This runs beside the engine."""
