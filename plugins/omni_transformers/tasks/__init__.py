"""The other tasks of transformers' pipelines. The stock pipeline prepares each input, and reads each output."""
