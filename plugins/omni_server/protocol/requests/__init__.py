"""Turns the fields of a body into those of the core's requests. It runs beside the engines."""
