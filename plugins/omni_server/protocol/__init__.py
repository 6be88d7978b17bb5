"""Reads HTTP bodies and writes replies, in the server's process, beside the engines."""
