"""Fast per-example backpropagation for small dense networks on a CPU.

>>> import bpfast
>>> X, y = bpfast.load_digits()
>>> model = bpfast.train(X, y, lam=1, iters=50)
>>> model.evaluate(X, y).accuracy > 0.95
True
"""

import lazy_loader

from bpfast import progress as progress
from bpfast.system import forking as forking  # its fork handler must precede any fork

__version__ = "0.3.0"

# `__init__.pyi` lists the exports. Each is imported on first use, because Numba is slow to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
