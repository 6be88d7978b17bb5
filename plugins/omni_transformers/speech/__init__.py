"""Speech to text with Whisper. The preparer runs beside the engine, and the runner in a worker."""
