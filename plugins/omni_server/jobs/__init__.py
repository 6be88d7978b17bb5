"""Video jobs that survive a restart. They are managed in the server's process, beside the engines."""
