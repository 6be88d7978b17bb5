"""The chat runner, which decides what each step reads and launches it. It runs in a worker."""
