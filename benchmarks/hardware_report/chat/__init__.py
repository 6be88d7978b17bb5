"""Times a language model's streamed replies, in Python and over HTTP, and works out how fast the memory allows."""
