"""Turns a chat request into tokens and sampling settings. It runs beside the engine."""
