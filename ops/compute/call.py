"""How kernels are declared, named and called.

A kernel's entry point is `status = entry(operands, shared, own)`. `shared` and `own` are the plan's
two files of 64-bit registers: the one that all threads share, and the calling thread's. `operands`
points at int32 register numbers, of which the negative ones index `own`.

There is one operand for each argument that the call gave, in their declared order. An address takes
two: a base, and an offset in bytes. A float is passed as its float32 bits. A group of arguments is
laid out where the group is declared.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from ..target.tiers import Tier

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    from ..core.algebra import Size
    from ..core.tensor import Ref
    from ..simd.vector import Pointer

    Planned = TypeVar("Planned")
    Received = TypeVar("Received")

    class Argument(Generic[Planned, Received]):
        """Tells the type checker what a step passes for a field, and what the kernel receives."""

        def __set__(self, call: object, value: Planned) -> None: ...

        def __get__(self, call: object, owner: object) -> Received:
            raise NotImplementedError

    # A kernel sees a number as Numba's own in a loop nest, and as a Value in a tile.
    Integer = Argument[Size, Any]
    Real = Argument[float, Any]
    # It is an integer or a float, like the elements that it is used with.
    Number = Argument[Size | float, Any]
    Address = Argument[Ref, Pointer]
    # Kernels skip the work for an argument that is left out, and see it as None.
    MaybeInteger = Argument[Size | None, Any]
    MaybeReal = Argument[float | None, Any]
    MaybeNumber = Argument[Size | float | None, Any]
    MaybeAddress = Argument[Ref | None, Pointer | None]
else:
    # At run time only the names of the annotations are read, and a warm start need not build them.
    Integer = Real = Number = Address = None
    MaybeInteger = MaybeReal = MaybeNumber = MaybeAddress = None

    def dataclass_transform(**_):
        return lambda record: record


ABSENT: Any = None  # This is the default of a field that a call may leave out.

# A parameter's type, as in `Variant.parameters`, must start with one of these for its annotation.
_KINDS = {
    "Integer": ("int64",),
    "Real": ("float32",),
    "Number": ("int64", "float32"),
    "Address": ("*",),
}


class Kernel(NamedTuple):
    """One specialization of a kernel: its signature, and the settings that change its code."""

    signature: type[Call]
    # The values are hashable, and their `repr` is part of the cache's key.
    settings: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        settings = " ".join(f"{name}={value}" for name, value in self.settings)
        return f"{self.signature.builder.rpartition('.')[2]} {settings}".strip()


class Variant(NamedTuple):
    """Everything that decides a kernel's machine code, apart from the source and the compiler."""

    tier: Tier
    kernel: Kernel
    # Each is a name and a type: "int64", "float32", or "*" and a NumPy type character.
    parameters: tuple[tuple[str, str], ...]


@dataclass_transform(kw_only_default=True)
class Arguments:
    """A subclass declares a group of fields, which a `Call` or another group can have as a field.

    A field that is annotated with one of the kinds above is an argument. One that is annotated
    `Group` or `Group | None` is a group. Any other is a setting, which changes the kernel's code.

    A step builds a group and passes it on, but never reads it. A kernel reads it by its path, as
    in `args.epilogue.bias`, and sees None for a group that was left out. Between the two a call
    is flat, which keeps planning quick, so the fields of all its groups need distinct names.
    """

    declared: ClassVar[tuple[str, ...]] = ()  # These are its own arguments and groups, in order.
    group_types: ClassVar[dict[str, type[Arguments]]] = {}
    # These two include the fields of its groups, in order.
    setting_names: ClassVar[tuple[str, ...]] = ()
    argument_kinds: ClassVar[dict[str, str]] = {}

    def __init_subclass__(cls) -> None:
        """Sort the annotations, which are strings, into groups, arguments and settings."""
        cls.group_types = dict(cls.group_types)  # Copy these, so as not to change the base's.
        cls.argument_kinds = dict(cls.argument_kinds)
        module = vars(sys.modules[cls.__module__])
        for name, annotation in cls.__annotations__.items():
            kind = str(annotation)
            group = module.get(kind.removesuffix(" | None"))
            if isinstance(group, type) and issubclass(group, Arguments):
                cls._declare_group(name, group, is_optional=kind.endswith(" | None"))
            elif kind.removeprefix("Maybe") in _KINDS:
                if name not in cls.declared:  # A subclass may declare an inherited field again.
                    cls.declared += (name,)
                cls.argument_kinds[name] = kind
            elif not kind.startswith("ClassVar"):
                cls.setting_names += (name,)
        names = [*cls.setting_names, *cls._argument_names()]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise TypeError(f"{cls.__name__} has more than one field {min(repeated)!r}")

    @classmethod
    def _declare_group(cls, name: str, group: type[Arguments], is_optional: bool) -> None:
        cls.declared += (name,)
        cls.group_types[name] = group
        cls.setting_names += group.setting_names
        for argument, kind in group.argument_kinds.items():
            optional_kind = "Maybe" + kind.removeprefix("Maybe")
            cls.argument_kinds[argument] = optional_kind if is_optional else kind

    @classmethod
    def _argument_names(cls) -> list[str]:
        nested = [name for group in cls.group_types.values() for name in group.argument_kinds]
        return nested + [name for name in cls.declared if name not in cls.group_types]

    def __init__(self, **fields: Any) -> None:
        for name in self.group_types:
            group = fields.pop(name, None)
            if group is not None:
                fields.update(group.__dict__)
        self.__dict__ = fields


class Call(Arguments):
    """A subclass is a kernel's signature, and an instance is one call.

    The kernel's builder takes the instruction set, and then all the settings by name.
    """

    builder: ClassVar[str] = ""  # This is "module.function", in the same folder as the signature.
    # If set, the entry point takes its arguments directly as int64s, as the executor's does.
    is_c_function: ClassVar[bool] = False

    def __init_subclass__(cls, builder: str = "", is_c_function: bool = False) -> None:
        super().__init_subclass__()
        cls.builder, cls.is_c_function = builder, is_c_function

    def fields(self) -> dict[str, Any]:
        """Return the values of its settings and arguments by name, with those of its groups."""
        return vars(self)

    def variant(self, tier: Tier) -> Variant:
        """Return the Variant that this call needs. Raise a TypeError if it breaks its signature."""
        fields = self.fields()
        settings = tuple(map(fields.__getitem__, self.setting_names))
        signature: Any = type(self)
        # Only a Ref has a `type_code`. Importing that class would slow a warm start.
        types: list[Any] = [getattr(v, "type_code", None) or type(v) for v in fields.values()]
        return _variant(tier, signature, settings, tuple(fields), tuple(types))


@functools.cache
def _variant(
    tier: Tier,
    signature: type[Call],
    settings: tuple[Any, ...],
    names: tuple[str, ...],
    types: tuple[str | type, ...],
) -> Variant:
    """Check the names and types of a call's fields against its signature, and make its Variant."""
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
    """Return a parameter's type, from a pointer's type character or from a number's class."""
    if isinstance(given, str):
        return "*" + ("B" if given == "?" else given)  # Kernels see bools as uint8s.
    if given and issubclass(given, float | np.floating):
        return "float32"
    if given is None:
        return "missing"
    return "int64" if hasattr(given, "__index__") else given.__name__


def c_function(signature: type[Call], tier: Tier) -> Variant:
    """Return the Variant of a signature that has `is_c_function` set."""
    parameters = tuple((name, "int64") for name in signature.argument_kinds)
    return Variant(tier, Kernel(signature, ()), parameters)
