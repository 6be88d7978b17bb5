"""The chat runner, which plans each step and launches it. It runs in a worker."""
