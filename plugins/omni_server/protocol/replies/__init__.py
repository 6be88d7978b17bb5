"""Writes results as JSON, as server-sent events or as files. It runs beside the engines."""
