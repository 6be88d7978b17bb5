"""The conformance kit, which checks that a platform does all that the runtime asks of it. It needs no network.

The names in `__init__.pyi` are public. Each is imported on first use, so a plugin can import `TinyModel` without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
