"""Records the ops of a decoding step once, and replays them without the Python code of the model."""
