"""Structured output, tool calls and reasoning. Grammars are written beside the engine, and applied in a worker."""
