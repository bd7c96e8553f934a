"""Mixed models declared once in PyMC, with interchangeable integrators for their random effects.

``__init__.pyi`` lists the whole public surface. Each name is imported on first use, so that the
command line answers without loading PyMC.
"""

import lazy_loader

from pgmm.clone import find_models_beside

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
find_models_beside()
