"""Pictures as the input of a language model."""
