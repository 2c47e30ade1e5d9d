"""How kernels are declared, named and called.

A kernel's entry is `status = entry(operands, shared, own)`. `operands` points at int32s, one for
each argument that the call gave, in their declared order, and two for an address: a base and
an offset in bytes. Each is the number of a 64-bit register, in `shared` or, if negative, in `own`.
A float is its float32 bits.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ..core.tensor import Ref
from ..target.tiers import Tier

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    from ..core.algebra import Size  # noqa: F401
    from ..simd.vector import Pointer  # noqa: F401

else:

    def dataclass_transform(**_):
        return lambda record: record


Given = TypeVar("Given")
Seen = TypeVar("Seen")


class Argument(Generic[Given, Seen]):
    """Tells the type checker what the planner gives, and what the kernel sees."""

    def __set__(self, call: object, value: Given) -> None: ...

    def __get__(self, call: object, owner: object) -> Seen:
        raise NotImplementedError


# A kernel sees a number as Numba's own in a loop nest, and as a Value in a tile.
Integer = Argument["Size", Any]
Real = Argument[float, Any]
Number = Argument["Size | float", Any]  # of the kind of the elements that it meets
Address = Argument[Ref, "Pointer"]
# Kernels skip the work for an argument that is left out, and see it as None.
MaybeInteger = Argument["Size | None", Any]
MaybeReal = Argument[float | None, Any]
MaybeNumber = Argument["Size | float | None", Any]
MaybeAddress = Argument[Ref | None, "Pointer | None"]
ABSENT: Any = None

_KINDS = {
    "Integer": ("int64",),
    "Real": ("float32",),
    "Number": ("int64", "float32"),
    "Address": ("*",),
}


class Kernel(NamedTuple):
    """One specialization of a kernel: its signature, and the settings that change its code."""

    signature: type[Call]
    settings: tuple[tuple[str, Any], ...]  # hashable, and their `repr` keys the cache

    def __str__(self) -> str:
        settings = " ".join(f"{name}={value}" for name, value in self.settings)
        return f"{self.signature.builder.rpartition('.')[2]} {settings}".strip()


class Variant(NamedTuple):
    """Everything that decides a kernel's machine code, but for the source and the compiler."""

    tier: Tier
    kernel: Kernel
    parameters: tuple[tuple[str, str], ...]  # names, with "int64", "float32" or "*<dtype>"


@dataclass_transform(kw_only_default=True)
class Call:
    """A subclass is a kernel's signature, and an instance is one call.

    Fields annotated as above are arguments. The others are settings, which the builder takes
    by name after the instruction set.
    """

    builder: ClassVar[str] = ""  # "module.function", in the folder of the signature
    is_c_function: ClassVar[bool] = False  # of int64s in their declared order, as the executor's
    setting_names: ClassVar[tuple[str, ...]] = ()
    argument_kinds: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls, builder: str = "", is_c_function: bool = False) -> None:
        cls.builder, cls.is_c_function = builder, is_c_function
        own = {name: str(kind) for name, kind in cls.__annotations__.items()}
        arguments = {n: kind for n, kind in own.items() if kind.removeprefix("Maybe") in _KINDS}
        cls.argument_kinds = cls.argument_kinds | arguments
        cls.setting_names += tuple(name for name in own if name not in arguments)

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields

    def fields(self) -> dict[str, Any]:
        """Return the values of its settings and arguments, by name."""
        return vars(self)

    def variant(self, tier: Tier) -> Variant:
        """Raises a TypeError unless the call fits its signature."""
        fields = self.fields()
        settings = tuple(map(fields.__getitem__, self.setting_names))
        signature: Any = type(self)
        types: list[Any] = [v.dtype.char if type(v) is Ref else type(v) for v in fields.values()]
        return _variant(tier, signature, settings, tuple(fields), tuple(types))


@functools.cache
def _variant(
    tier: Tier,
    signature: type[Call],
    settings: tuple[Any, ...],
    names: tuple[str, ...],
    types: tuple[str | type, ...],
) -> Variant:
    given = {name: kind for name, kind in zip(names, types) if kind is not type(None)}
    if unknown := set(names) - {*signature.argument_kinds, *signature.setting_names}:
        raise TypeError(f"{signature.__name__} has no field {min(unknown)!r}")
    parameters = []
    for name, declared in signature.argument_kinds.items():
        if name in given or not declared.startswith("Maybe"):
            kind = _kind(given.get(name))
            if not kind.startswith(_KINDS[declared.removeprefix("Maybe")]):
                raise TypeError(f"{signature.__name__}.{name} must be {declared}, but is {kind}")
            parameters.append((name, kind))
    kernel = Kernel(signature, tuple(zip(signature.setting_names, settings)))
    return Variant(tier, kernel, tuple(parameters))


def _kind(given: str | type | None) -> str:
    """From a pointer's type character, or a number's class."""
    if isinstance(given, str):
        return "*" + ("B" if given == "?" else given)
    if given and issubclass(given, float | np.floating):
        return "float32"
    return (
        "int64" if given and hasattr(given, "__index__") else given.__name__ if given else "missing"
    )


def c_function(signature: type[Call], tier: Tier) -> Variant:
    parameters = tuple((name, "int64") for name in signature.argument_kinds)
    return Variant(tier, Kernel(signature, ()), parameters)
