"""The metrics and the log of requests, which are kept in the server's process, beside the engines."""
