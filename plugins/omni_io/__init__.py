"""Reads and writes users' files: inputs, pictures, audio, outputs and reports.

This is a plain library, and no plugin. The names in `__init__.pyi` are public, and each is imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
