"""Replies that have a shape: structured output, tool calls and reasoning."""
