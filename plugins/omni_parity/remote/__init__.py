"""Judges an OpenAI-compatible server against a recording, from its answers alone."""
