"""What `tflite-accel compile --tune` may decide in place of the cost models."""

from collections.abc import Container
from typing import NamedTuple


class Choices(NamedTuple):
    """Overrides for one plan. With the default values, the cost models decide everything."""

    # Each pair is a node's index and the name of an algorithm, which is taken only if it applies.
    algorithms: tuple[tuple[int, str], ...] = ()
    depth_first: bool = True  # If not set, no steps are grouped depth-first.

    def of_nodes(self, nodes: Container[int]) -> "Choices":
        """Return the choices without those for other nodes."""
        return self._replace(algorithms=tuple(pair for pair in self.algorithms if pair[0] in nodes))


UNTUNED = Choices()
