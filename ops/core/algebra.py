"""Symbolic sizes, which let one plan serve many input shapes.

A `Size` is an int or a `Symbolic`. A Symbolic is an integer that is not known while planning: a
polynomial over variable input dimensions and loop counters. Planning code computes with both alike,
and the plan gets code that evaluates each Symbolic once the shapes are known.

A plan is made for one set of shapes, and a Symbolic's value for those shapes is its hint. Whenever
Python needs a definite answer about a Symbolic, it gets the answer for the hint. The plan then
gains a guard: a condition that is checked whenever the shapes change. If a guard fails, another
plan is made. For a dimension `n` whose hint is 100:

    n * 4 + 8        is a Symbolic with the hint 408, and adds no guard.
    if n > 16:       takes the branch, and adds the guard n >= 17.
    range(n)         needs an int, and adds the guard n == 100. This is called pinning the size.
    smaller(n, 16)   is a Symbolic, and adds no guard, whereas min(n, 16) would add one.
    estimate(n)      is 100, and adds no guard, so it may steer a cost but never a result.

So code that treats every size as an int is still right, but each pinned size costs a plan for every
value that it takes. `sizes.py` has more ways to avoid guards.

Each Symbolic also has a lower and an upper bound. A comparison that they decide needs no guard.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .float_functions import float_result

# A monomial is a product of atoms, given by their sorted indices in `Algebra.atoms`.
Monomial = tuple[int, ...]
# These are a polynomial's coefficients. The empty monomial has the constant term.
Terms = dict[Monomial, int]

UNBOUNDED = 1 << 62  # This bound stands for infinity, and still fits in a register.


class VariableKeyError(TypeError):
    """A Symbolic was hashed. A lookup by its value would pin it without anyone noticing."""


class Operation(enum.Enum):
    """How an Atom gets its value."""

    INPUT = enum.auto()  # It is a dimension, a loop counter, a task's edge or a loaded value.
    SAME = enum.auto()  # It equals its operand, but has tighter bounds.
    DIVIDE = enum.auto()  # It rounds down, and gives 0 unless the divisor is positive.
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    BIT_LENGTH = enum.auto()
    POWER_OF_TWO = enum.auto()
    FLOAT = enum.auto()  # It applies its third operand, a FloatFunction, to the other two.


_MEANINGS: dict[Operation, Callable[..., int]] = {
    Operation.SAME: lambda value: value,
    Operation.DIVIDE: lambda dividend, divisor: dividend // divisor if divisor > 0 else 0,
    Operation.MINIMUM: min,
    Operation.MAXIMUM: max,
    Operation.BIT_LENGTH: int.bit_length,
    Operation.POWER_OF_TWO: lambda exponent: 1 << (exponent & 63),
    Operation.FLOAT: float_result,
}


class Atom(NamedTuple):
    """A variable of the polynomials: an input, or an operation that no polynomial can express."""

    operation: Operation
    operands: tuple[Size, ...]
    size: Symbolic  # This is the polynomial that consists of just this atom.


class Form:
    """A polynomial with no constant term, together with its bounds and its hint.

    There is one object for each polynomial, so a bound that is learned about n also serves n + 1.
    """

    __slots__ = ("algebra", "depth", "high", "hint", "low", "terms")

    def __init__(
        self, algebra: Algebra, terms: Terms, low: int, high: int, hint: int, depth: int
    ) -> None:
        self.algebra = algebra
        self.terms = terms
        self.low, self.high = low, high
        self.hint = hint
        # The depth is 0 if the shapes alone decide the value. Otherwise the value changes as the
        # plan runs and has no hint, and the depth is that of the task or loop that decides it.
        self.depth = depth


class Algebra:
    """The atoms, the polynomials and the guards of one plan."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[Any, Symbolic] = {}  # The plan holds while none is negative.
        self.results: dict[Any, Size] = {}  # This caches the result of each operation.
        self._forms: dict[frozenset[tuple[Monomial, int]], Form] = {}

    def input(self, name: Any, low: int, high: int, hint: int = 0, depth: int = 0) -> Symbolic:
        """Return a size whose value comes from outside, such as a dimension or a loop counter.

        The bounds are taken on trust, so for a dimension the caller must add guards for them.
        """
        return self._atom((name, low, high, depth), Operation.INPUT, (), low, high, hint, depth)

    def apply(self, operation: Operation, operands: tuple[Size, ...], low: int, high: int) -> Size:
        """Return the atom for an operation, given bounds on its result."""
        if low == high:
            return low
        depth = max([size.form.depth for size in operands if isinstance(size, Symbolic)])
        hint = 0 if depth else _MEANINGS[operation](*map(estimate, operands))
        key = (operation, *map(identity, operands))
        if operation is Operation.SAME:
            key += low, high
        return self._atom(key, operation, operands, low, high, hint, depth)

    def _atom(
        self,
        key: Any,
        operation: Operation,
        operands: tuple[Size, ...],
        low: int,
        high: int,
        hint: int,
        depth: int,
    ) -> Symbolic:
        size = self.results.get(key)
        if not isinstance(size, Symbolic):
            terms: Terms = {(len(self.atoms),): 1}
            form = Form(self, terms, low, high, hint, depth)
            self._forms[frozenset(terms.items())] = form
            size = self.results[key] = Symbolic(form, 0)
            self.atoms.append(Atom(operation, operands, size))
        return size

    def polynomial(self, terms: Terms, low: int = -UNBOUNDED, high: int = UNBOUNDED) -> Size:
        """Return the Size with these terms, whose dict it takes over.

        The caller may know tighter bounds than the terms imply.
        """
        constant = terms.pop((), 0)
        if 0 in terms.values():
            terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not terms:
            return constant
        key = frozenset(terms.items())
        form = self._forms.get(key) or self._forms.setdefault(key, self._form(terms))
        if low - constant > form.low:
            form.low = low - constant
        if high - constant < form.high:
            form.high = high - constant
        return Symbolic(form, constant)

    def _form(self, terms: Terms) -> Form:
        """Return a new Form, whose bounds, hint and depth follow from those of its atoms."""
        least = most = hint = depth = 0
        for monomial, factor in terms.items():
            low = high = factor
            for number in monomial:
                atom = self.atoms[number].size.form
                low, high = _product_bounds(low, high, atom.low, atom.high)
                factor *= atom.hint
                if atom.depth > depth:
                    depth = atom.depth
            least, most, hint = least + low, most + high, hint + factor
        return Form(self, terms, least, most, hint, depth)

    def close(self) -> None:
        """Break the reference cycles with the sizes, so that they are freed at once."""
        for table in (self.atoms, self.guards, self.results, self._forms):
            table.clear()

    def guard(self, size: Size) -> None:
        """Restrict the plan to shapes for which `size` is not negative."""
        if isinstance(size, Symbolic):
            self.guards[identity(size)] = size


class Symbolic:
    """An integer that is not known while planning: a Form plus a constant.

    It supports +, -, *, //, % and 1 << size. A comparison returns a Condition.
    """

    __slots__ = ("constant", "form")

    def __init__(self, form: Form, constant: int) -> None:
        self.form, self.constant = form, constant

    @property
    def terms(self) -> Terms:
        return {**self.form.terms, (): self.constant}

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, Symbolic):
            return Symbolic(self.form, self.constant + _as_int(other))
        first, second = self.form, other.form
        results, key = first.algebra.results, ("+", first, second)
        if key not in results:
            terms = first.terms.copy()
            for monomial, factor in second.terms.items():
                terms[monomial] = terms.get(monomial, 0) + factor
            low, high = first.low + second.low, first.high + second.high
            results[key] = first.algebra.polynomial(terms, low, high)
        return results[key] + (self.constant + other.constant)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Symbolic):
            return self._scaled(_as_int(other))
        results = self.form.algebra.results
        key = "*", self.form, self.constant, other.form, other.constant
        if key not in results:
            low, high = _product_bounds(lowest(self), highest(self), lowest(other), highest(other))
            terms = _product(self.terms, other.terms)
            results[key] = self.form.algebra.polynomial(terms, low, high)
        return results[key]

    def _scaled(self, factor: int) -> Size:
        if factor in (0, 1):
            return self if factor else 0
        form = self.form
        results, key = form.algebra.results, ("*", form, self.constant, factor)
        if key not in results:
            terms = {monomial: number * factor for monomial, number in form.terms.items()}
            terms[()] = self.constant * factor
            low, high = _product_bounds(factor, factor, lowest(self), highest(self))
            results[key] = form.algebra.polynomial(terms, low, high)
        return results[key]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self._scaled(-1)

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self.form.algebra, self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _quotient(self.form.algebra, other, self)

    def __mod__(self, other: Size) -> Size:
        return _remainder(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _remainder(other, self)

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __rdivmod__(self, other: Size) -> tuple[Size, Size]:
        return other // self, other % self

    def __rlshift__(self, other: int) -> Size:
        # The limit on the exponent keeps the bounds within UNBOUNDED.
        low, high = (1 << min(max(bound, 0), 62) for bound in (lowest(self), highest(self)))
        return other * self.form.algebra.apply(Operation.POWER_OF_TWO, (self,), low, high)

    def bit_length(self) -> Size:
        """Return `int.bit_length` of a size that is not negative."""
        low, high = max(lowest(self), 0).bit_length(), highest(self).bit_length()
        return self.form.algebra.apply(Operation.BIT_LENGTH, (self,), low, high)

    def __ge__(self, other: Size) -> Condition:
        return Condition(self - other)

    def __gt__(self, other: Size) -> Condition:
        return Condition(self - other - 1)

    def __le__(self, other: Size) -> Condition:
        return Condition(other - self)

    def __lt__(self, other: Size) -> Condition:
        return Condition(other - self - 1)

    def __eq__(self, other: Any) -> Condition:  # type: ignore[override]
        if not hasattr(other, "__index__"):
            return NotImplemented  # type: ignore[no-any-return]
        return Condition(-_distance(self, other), tightens=False)

    def __ne__(self, other: Any) -> Condition:  # type: ignore[override]
        if not hasattr(other, "__index__"):
            return NotImplemented  # type: ignore[no-any-return]
        return Condition(_distance(self, other) - 1)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        """Return the hint, and pin the size: the plan then holds for this value alone."""
        hint = estimate(self)
        bool(self == hint)  # Taking the truth value adds the guard.
        return hint

    def __hash__(self) -> int:
        raise VariableKeyError(
            "a variable size cannot be a key: use its `identity`, or pin it with `int`"
        )

    def __repr__(self) -> str:
        return "?" if self.form.depth else str(estimate(self))


Size = int | Symbolic


class Condition:
    """A comparison of sizes, in the form `margin >= 0`.

    Taking its truth value adds a guard, unless the margin's bounds decide it.
    """

    __slots__ = ("margin", "tightens")

    def __init__(self, margin: Size, tightens: bool = True) -> None:
        # If `tightens` is set, a guard that the condition holds also raises the margin's lower
        # bound. An equality must not, or each value of a pinned size would get kernels of its own.
        self.tightens = tightens
        self.margin = margin

    def __bool__(self) -> bool:
        if lowest(self.margin) >= 0 or highest(self.margin) < 0:
            return lowest(self.margin) >= 0
        holds = estimate(self.margin) >= 0
        margin = self.margin if holds else -1 - self.margin  # m < 0 is the same as -1 - m >= 0.
        assert isinstance(margin, Symbolic)
        margin.form.algebra.guard(margin)
        if self.tightens or not holds:
            margin.form.low = max(margin.form.low, -margin.constant)
        return holds


def estimate(size: Size) -> int:
    """Return the hint, and add no guard. It may steer costs, but never results."""
    if not isinstance(size, Symbolic):
        return size
    if size.form.depth:
        raise TypeError(
            "a size that changes as the plan runs cannot steer planning: use `Emitter.when`"
        )
    return size.form.hint + size.constant


def lowest(size: Size) -> int:
    """Return a lower bound on the size, for all shapes that the plan holds for."""
    return size.form.low + size.constant if isinstance(size, Symbolic) else size


def highest(size: Size) -> int:
    """Return an upper bound on the size, for all shapes that the plan holds for."""
    return size.form.high + size.constant if isinstance(size, Symbolic) else size


def identity(size: Size) -> Any:
    """Return a hashable key that is equal for equal polynomials."""
    return (size.form, size.constant) if isinstance(size, Symbolic) else size


def bounded(size: Size, low: int, high: int = UNBOUNDED) -> Size:
    """Return the same size with tighter bounds, which must hold wherever the result is used."""
    if not isinstance(size, Symbolic) or (lowest(size) >= low and highest(size) <= high):
        return size
    low, high = max(low, lowest(size)), min(high, highest(size))
    return size.form.algebra.apply(Operation.SAME, (size,), low, high)


def smaller(first: Size, second: Size) -> Size:
    """Return the lesser of two sizes. Unlike `min`, this adds no guard."""
    if isinstance(first, Symbolic) or isinstance(second, Symbolic):
        return _extreme(Operation.MINIMUM, first, second)
    return first if first < second else second


def larger(first: Size, second: Size) -> Size:
    """Return the greater of two sizes. Unlike `max`, this adds no guard."""
    if isinstance(first, Symbolic) or isinstance(second, Symbolic):
        return _extreme(Operation.MAXIMUM, first, second)
    return first if first > second else second


def _extreme(operation: Operation, first: Size, second: Size) -> Size:
    excess = first - second
    if lowest(excess) >= 0:
        return first if operation is Operation.MAXIMUM else second
    if highest(excess) <= 0:
        return second if operation is Operation.MAXIMUM else first
    assert isinstance(excess, Symbolic)
    pick = _MEANINGS[operation]
    low, high = pick(lowest(first), lowest(second)), pick(highest(first), highest(second))
    return excess.form.algebra.apply(operation, (first, second), low, high)


def _distance(first: Size, second: Size) -> Size:
    return larger(first - second, second - first)


def _as_int(number: Any) -> int:
    """Convert a NumPy integer, which would wrap. A float raises, since it needs `estimate`."""
    return number.__index__()  # type: ignore[no-any-return]


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Symbolic) else {(): size}


def _product(first: Terms, second: Terms) -> Terms:
    terms: Terms = {}
    for left, left_factor in first.items():
        for right, right_factor in second.items():
            monomial = tuple(sorted(left + right)) if left and right else left or right
            terms[monomial] = terms.get(monomial, 0) + left_factor * right_factor
    return terms


def _product_bounds(low: int, high: int, other_low: int, other_high: int) -> tuple[int, int]:
    if other_low >= 0:  # This is the usual case, and needs no search among the corners.
        return (
            low * (other_low if low >= 0 else other_high),
            high * (other_high if high >= 0 else other_low),
        )
    corners = low * other_low, low * other_high, high * other_low, high * other_high
    return min(corners), max(corners)


def _remainder(dividend: Size, divisor: Size) -> Size:
    rest = dividend - dividend // divisor * divisor
    return bounded(rest, 0, highest(divisor) - 1) if lowest(divisor) >= 0 else rest


def _quotient(algebra: Algebra, dividend: Size, divisor: Size) -> Size:
    if lowest(divisor) < 0 and divisor < 0:  # DIVIDE needs a positive divisor.
        dividend, divisor = -dividend, -divisor
    key = ("//", identity(dividend), identity(divisor))
    if key not in algebra.results:
        if isinstance(divisor, Symbolic):
            algebra.results[key] = _over_polynomial(algebra, dividend, divisor)
        else:
            algebra.results[key] = _over_number(algebra, dividend, _as_int(divisor))
    return algebra.results[key]


def _over_number(algebra: Algebra, dividend: Size, divisor: int) -> Size:
    """Divide by an int. Multiples come out and common factors cancel, so equal sizes look equal."""
    terms = _terms(dividend)
    # The terms that the divisor divides come out, and so does the constant term's quotient. The
    # remainder of the constant term stays with the rest. Its monomial is the empty one.
    multiples = {
        m: factor // divisor for m, factor in terms.items() if not (m and factor % divisor)
    }
    rest = {m: factor for m, factor in terms.items() if m not in multiples}
    common = math.gcd(divisor, *rest.values())
    rest = {m: factor // common for m, factor in (rest | {(): terms[()] % divisor}).items()}
    fraction = algebra.polynomial(rest)
    reduced = divisor // common
    low, high = lowest(fraction) // reduced, highest(fraction) // reduced
    total = algebra.polynomial(multiples) + algebra.apply(
        Operation.DIVIDE, (fraction, reduced), low, high
    )
    low, high = lowest(dividend) // divisor, highest(dividend) // divisor
    return algebra.polynomial(_terms(total), low, high)


def _over_polynomial(algebra: Algebra, dividend: Size, divisor: Symbolic) -> Size:
    exact = _exact_quotient(_terms(dividend), divisor.terms)
    if exact is not None:
        return algebra.polynomial(exact)
    least, most = max(lowest(divisor), 1), max(highest(divisor), 1)
    low, high = lowest(dividend), highest(dividend)
    low, high = min(low // least, low // most), max(high // least, high // most)
    return algebra.apply(Operation.DIVIDE, (dividend, divisor), low, high)


def _exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """Return the result of long division, or None if it leaves a remainder."""

    def leading(terms: Terms) -> Monomial:
        return max(terms, key=lambda monomial: (len(monomial), monomial))

    lead = leading(divisor)
    quotient = {}
    # Each round drops the terms that have cancelled, and then cancels the leading one.
    while dividend := {monomial: factor for monomial, factor in dividend.items() if factor}:
        top = leading(dividend)
        factor, rest = divmod(dividend[top], divisor[lead])
        lacks_an_atom = any(top.count(atom) < lead.count(atom) for atom in lead)
        if rest or lacks_an_atom:
            return None
        atoms = list(top)
        for atom in lead:
            atoms.remove(atom)
        quotient[tuple(atoms)] = factor
        for monomial, taken in _product({tuple(atoms): factor}, divisor).items():
            dividend[monomial] = dividend.get(monomial, 0) - taken
    return quotient
