"""The built-in kinds of request, each with its fields."""
