"""Read the few facts from a model's FlatBuffer that no context gives."""

from __future__ import annotations

import struct

# These are the numbers of fields in the schema's tables.
_SUBGRAPHS, _BUFFERS, _SIGNATURE_DEFS = 2, 4, 7  # Model
_TENSORS = 0  # SubGraph
_BUFFER = 2  # Tensor
_DATA = 0  # Buffer
_SUBGRAPH_INDEX = 4  # SignatureDef


class ModelBytes:
    """Its methods raise struct.error or IndexError if the model is damaged."""

    def __init__(self, content: memoryview) -> None:
        self._content = content

    def signature_subgraphs(self) -> set[int]:
        tables = map(self._follow, self._vector(self._follow(0), _SIGNATURE_DEFS))
        return {self._index(table, _SUBGRAPH_INDEX) for table in tables}

    def constant_offset(self, subgraph: int, tensor: int) -> int:
        """Return where a constant's values start."""
        root = self._follow(0)
        table = self._follow(self._vector(root, _SUBGRAPHS)[subgraph])
        table = self._follow(self._vector(table, _TENSORS)[tensor])
        table = self._follow(self._vector(root, _BUFFERS)[self._index(table, _BUFFER)])
        return self._vector(table, _DATA).start

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self._content, at)[0])

    def _follow(self, at: int) -> int:
        return at + self._number("I", at)

    def _field(self, table: int, number: int) -> int | None:
        """Return where a field lies, or None if it has its default value."""
        vtable, entry = table - self._number("i", table), 4 + 2 * number
        offset = self._number("H", vtable + entry) if entry < self._number("H", vtable) else 0
        return table + offset if offset else None

    def _index(self, table: int, number: int) -> int:
        place = self._field(table, number)
        return 0 if place is None else self._number("I", place)

    def _vector(self, table: int, number: int) -> range:
        """Return where a vector's elements lie, if each is an offset of 4 bytes."""
        if (place := self._field(table, number)) is None:
            return range(0)
        start = self._follow(place) + 4
        return range(start, start + 4 * self._number("I", start - 4), 4)
