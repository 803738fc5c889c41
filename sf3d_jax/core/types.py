"""Type aliases for progress callbacks and host arrays."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

ProgressCallback = Callable[[float, int], None]  # called with (completed, total)
BoolArray = NDArray[np.bool_]
ComplexArray = NDArray[np.complex128]
FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int_]
