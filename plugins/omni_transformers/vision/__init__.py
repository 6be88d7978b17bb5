"""Pictures as a language model's input. They are processed beside the engine, and encoded in a worker."""
