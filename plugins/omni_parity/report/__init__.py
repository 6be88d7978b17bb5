"""The report, and its forms as text, HTML, a picture and reproducer scripts. It runs beside the engine."""
