"""Records what a run does. The watcher runs in the worker, which for parity shares a process with the engine."""
