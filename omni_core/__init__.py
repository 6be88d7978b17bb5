"""An inference runtime for diffusers and transformers models.

The names in `__init__.pyi` are public. Each is imported on first use, so importing this package loads no torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
