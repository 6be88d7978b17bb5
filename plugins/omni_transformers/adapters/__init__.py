"""LoRA adapters for language models. Each request of a batch may have its own."""
