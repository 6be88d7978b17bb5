"""The built-in executors, and the code that runs their workers."""
