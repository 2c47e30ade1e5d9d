"""Reading the options of a custom operator: a FlexBuffer map of strings and integer lists."""

from .errors import Unsupported, require

_INT, _UINT, _STRING, _MAP, _VECTOR, _INT_VECTOR, _UINT_VECTOR = 1, 2, 5, 9, 10, 11, 12
_DAMAGED = "its options are not a FlexBuffer map"
_MOST_ITEMS = 64


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data

    def bytes_at(self, start: int, count: int) -> bytes:
        require(0 <= start <= start + count <= len(self.data), _DAMAGED)
        return self.data[start : start + count]

    def number(self, at: int, width: int, signed: bool = False) -> int:
        return int.from_bytes(self.bytes_at(at, width), "little", signed=signed)

    def follow(self, slot: int, width: int) -> int:
        return slot - self.number(slot, width)

    def slots(self, start: int, width: int) -> range:
        count = self.number(start - width, width)
        require(count <= _MOST_ITEMS, "its options are too long")
        return range(start, start + count * width, width)

    def typed_slots(self, start: int, width: int) -> list[tuple[int, int]]:
        """Each item's slot, and the byte that gives its type."""
        slots = self.slots(start, width)
        return list(zip(slots, self.bytes_at(slots.stop, len(slots))))

    def integer(self, slot: int, width: int, kind: int) -> int | None:
        return self.number(slot, width, kind == _INT) if kind in (_INT, _UINT) else None

    def value(self, slot: int, slot_width: int, packed: int) -> object:
        kind, width = packed >> 2, 1 << (packed & 3)
        if kind not in (_STRING, _VECTOR, _INT_VECTOR, _UINT_VECTOR):
            return self.integer(slot, slot_width, kind)
        start = self.follow(slot, slot_width)
        if kind == _STRING:
            return self.bytes_at(start, self.number(start - width, width)).decode("latin-1")
        if kind == _VECTOR:
            return [self.integer(at, width, own >> 2) for at, own in self.typed_slots(start, width)]
        return [self.number(at, width, kind == _INT_VECTOR) for at in self.slots(start, width)]

    def key(self, slot: int, width: int) -> str:
        start = self.follow(slot, width)
        return self.bytes_at(start, self.data.find(0, max(start, 0)) - start).decode("latin-1")


def read_map(data: bytes) -> dict[str, object]:
    """Values of any other type are None."""
    reader = _Reader(data)
    packed, root_width = reader.bytes_at(len(data) - 2, 2)
    if packed >> 2 != _MAP:
        raise Unsupported(_DAMAGED)
    start, width = reader.follow(len(data) - 2 - root_width, root_width), 1 << (packed & 3)
    keys = reader.follow(start - 3 * width, width)
    key_width = reader.number(start - 2 * width, width)
    require(key_width in (1, 2, 4, 8), _DAMAGED)
    return {
        reader.key(key, key_width): reader.value(slot, width, kind)
        for key, (slot, kind) in zip(
            reader.slots(keys, key_width), reader.typed_slots(start, width)
        )
    }
