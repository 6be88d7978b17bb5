"""Turns the inputs of a call into prepared requests. This runs beside the engine, before anything is queued."""
