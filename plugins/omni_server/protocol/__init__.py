"""The formats of the HTTP API, which are read and written in the server's process, beside the engines.

A body goes through `parsing` and then `requests`, and its results go through `replies`.
"""
