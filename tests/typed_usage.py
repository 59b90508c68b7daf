"""A user's script. It is never run: mypy checks it with the package, so the public names must have their types."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import mucosa

assert_type(mucosa.train("data", "run", recipe="fast", minutes=5), dict[str, Any] | None)
assert_type(mucosa.evaluate("run", ["a", "b"], "scores"), dict[str, Any])
assert_type(mucosa.load("run", threshold=0.4).predict("frame.png").mask, NDArray[np.uint8] | None)
