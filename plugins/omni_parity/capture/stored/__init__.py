"""The contents of a recording, and its file. The worker fills in a trace, and the rest runs beside the engine."""
