"""The conformance kit: does a platform do all that the runtime asks of it? It needs no network."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
