"""Video jobs: stored requests that a client polls, and that survive a restart. They run beside the engines.

In this package, "job" always means a video job, and never the scheduler's `Job`.
"""
