"""The HTTP endpoints, which run in the server's process, beside the engines."""
