"""An inference runtime for diffusers and transformers models.

The names in `__init__.pyi` are public. Each is imported on first use, so importing this package loads no torch.
"""

import os

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Modules that have moved still import under their old names.
__path__.append(os.path.join(os.path.dirname(__file__), "_moved"))
