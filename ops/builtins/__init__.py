"""The TensorFlow Lite operators, with a module for each family of them."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from ..core.node import Node
from ..registry.operator import BUILTIN_OPERATORS, INTERNAL_OPERATORS, Operator
from ..registry.traits import UNIMPLEMENTED_TRAITS, Trait


@functools.cache
def operators() -> dict[str, Operator]:
    """Return every builtin operator by name. Each module here registers its own when imported."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return dict(sorted(BUILTIN_OPERATORS.items()))


def operator_of(node: Node) -> Operator:
    return INTERNAL_OPERATORS.get(node.name) or operators()[node.name]


def traits_of(node: Node) -> Trait:
    """Return the traits of the node's operator, even if the delegate does not implement it."""
    operator = INTERNAL_OPERATORS.get(node.name) or operators().get(node.name)
    return operator.traits if operator else UNIMPLEMENTED_TRAITS.get(node.name, Trait.NONE)
