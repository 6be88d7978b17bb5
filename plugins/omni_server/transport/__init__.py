"""Connections, uploads and the stop of the server: what comes before a route. It runs beside the engines."""
