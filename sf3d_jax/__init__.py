"""A differentiable multi-agent driving simulator with forces at every wheel.

`__init__.pyi` lists the public names. Each is imported on first use, so importing the package is
fast and initializes no device.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
