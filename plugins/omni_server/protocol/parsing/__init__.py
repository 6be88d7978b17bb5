"""Turns the bytes of a body into a dict of fields, within limits on their size. It runs beside the engines."""
