"""Reads a request's input pictures. This runs beside the engine, and in a worker that needs more of their pixels."""
