"""Encoder-decoder language models, such as T5 and BART, which answer as any other language model does."""
