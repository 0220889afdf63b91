"""Array conventions. No function modifies an array that it receives."""

import numpy as np
from numpy.typing import NDArray

# (height, width, 3 or 4), sRGB in [0, 1], with straight alpha last.
ImageArray = NDArray[np.float32]
# (height, width), in [0, 1]; 1 selects the pixel.
Mask = NDArray[np.float32]
BinaryMask = NDArray[np.bool_]
