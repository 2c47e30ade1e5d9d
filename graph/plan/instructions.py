"""Turn sizes, loops and conditions into a plan's instructions.

Each size is computed once, in the outermost scope that can compute it. The outermost of all is the
shape code, which runs only when the shapes change. It writes shared registers, which are numbered
from 0 up. A stage writes registers that each thread has for itself, whose numbers are negative.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...ops.core.algebra import (
    Algebra,
    Condition,
    Operation,
    Size,
    Symbolic,
    Terms,
    estimate,
    highest,
    identity,
    lowest,
    smaller,
)
from .format import FIRST_EDGE, INSTRUCTION_LENGTH, Opcode, Plan


class _Scope(NamedTuple):
    code: list[int]
    registers: dict[Any, int]  # This has the register of each size, by the size's identity.


class Code:
    """The instructions being written, as a stack of open scopes. The first is the shape code."""

    def __init__(self, plan: Plan, algebra: Algebra) -> None:
        self.plan = plan
        self.algebra = algebra
        self._scopes = [_Scope([], {})]
        self.numbers: dict[int, int] = {}  # This has the register of each constant.
        # A stage's first registers, down to FIRST_EDGE, have fixed meanings.
        self._thread_registers = self.most_thread_registers = -FIRST_EDGE
        self._atoms_done = 0  # The shape code has computed its atoms up to this one.

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    @property
    def shape_code(self) -> list[int]:
        return self._scopes[0].code

    def emit(self, *words: int) -> None:
        self._scopes[-1].code.extend(words)

    def shared(self, value: int = 0) -> int:
        """Return a new shared register."""
        self.plan.registers.append(value)
        return len(self.plan.registers) - 1

    def register(self, size: Size) -> int:
        """Return a register that holds the size, from here to the end of the scope."""
        if not isinstance(size, Symbolic):
            if size not in self.numbers:
                self.numbers[size] = self.shared(_wrapped(int(size)))
            return self.numbers[size]
        known = self._scopes[size.form.depth].registers
        key = identity(size)
        register = known.get(key)
        if register is None:
            register = known[key] = self._compute(size)
        return register

    def define(self, size: Symbolic, register: int) -> bool:
        """Say in which register a variable arrives. Return False if it already has another."""
        known = self._scopes[size.form.depth].registers
        return known.setdefault(identity(size), register) == register

    def row(self, sizes: Sequence[Size]) -> int:
        """Put the sizes in consecutive shared registers, and return the first of those."""
        zero = self.register(0)
        first = len(self.plan.registers)
        self.plan.registers += map(estimate, sizes)
        for register, size in enumerate(sizes, first):
            if isinstance(size, Symbolic):
                source = self.register(size)
                self.shape_code.extend((Opcode.MULTIPLY_ADD, register, zero, zero, source))
        return first

    def guard(self, first: int, second: int) -> None:
        """Make the plan hold only if the first register is at least the second."""
        self.shape_code.extend((Opcode.GUARD, 0, first, second, 0))

    def add_guards(self) -> None:
        """Emit the algebra's guards. Nothing in the shape code can trap, so they may come last."""
        for margin in list(self.algebra.guards.values()):
            self.guard(self.register(margin - margin.constant), self.register(-margin.constant))

    def _compute(self, size: Symbolic) -> int:
        """Emit the instructions for a size, in the scope of its depth, and return its register."""
        atoms, terms = self.algebra.atoms, size.form.terms
        depth = size.form.depth
        latest = max([n for term in terms for n in term if atoms[n].size.form.depth == depth])
        operation, operands, atom = atoms[latest]
        # Unless the size is a single atom, write it as `atom * factor + rest` (Horner's rule).
        # `latest` is the atom that changes most often, so the other two can move to outer scopes.
        if size.constant or size.form is not atom.form:
            factor: Terms = {}
            rest: Terms = {(): size.constant}
            for monomial, number in terms.items():
                if latest in monomial:
                    at = monomial.index(latest)
                    factor[monomial[:at] + monomial[at + 1 :]] = number
                else:
                    rest[monomial] = number
            parts = atom, self.algebra.polynomial(factor), self.algebra.polynomial(rest)
            return self._instruction(Opcode.MULTIPLY_ADD, size, parts)
        # Compute earlier atoms first, since an atom may depend on a longer chain of others than
        # Python can recurse through.
        while not depth and self._atoms_done < latest:
            earlier = atoms[self._atoms_done]
            self._atoms_done += 1
            if not earlier.size.form.depth:
                self.register(earlier.size)
        if operation is Operation.SAME:
            return self.register(operands[0])
        return self._instruction(Opcode[operation.name], size, operands)

    def _instruction(self, opcode: Opcode, size: Symbolic, operands: Sequence[Size]) -> int:
        registers = [*map(self.register, operands), 0, 0][:3]  # Unused operands are 0.
        result = (
            self._new_thread_register()
            if size.form.depth
            else self.shared(_wrapped(estimate(size)))
        )
        self._scopes[size.form.depth].code.extend((opcode, result, *registers))
        return result

    def load(self, base: int, offset: Size, low: int, high: int) -> Size:
        """Emit the load of an int32 that lies between `low` and `high`, and return it as a size."""
        address = self.register(offset)
        result = self._new_thread_register()
        self.emit(Opcode.LOAD, result, base, address, 0)
        size = self.algebra.input(("loaded", result), low, high, depth=self.depth)
        self.define(size, result)
        return size

    def _new_thread_register(self) -> int:
        self._thread_registers += 1
        self.most_thread_registers = max(self.most_thread_registers, self._thread_registers)
        return -self._thread_registers

    def open_stage(self) -> None:
        self._thread_registers = -FIRST_EDGE
        self._scopes.append(_Scope([], {}))

    def close_stage(self) -> list[int]:
        self.emit(Opcode.RETURN)
        return self._scopes.pop().code

    def repeat(self, count: Size) -> Iterator[Size]:
        for _ in self.when(count > 0):
            if highest(count) == 1:
                yield 0
                continue
            limit = self.register(count)
            counter = self._new_thread_register()
            zero = self.register(0)
            self._scopes.append(_Scope([], {}))
            index = self.algebra.input("counter", 0, highest(count) - 1, depth=self.depth)
            self.define(index, counter)
            yield index
            body = self._scopes.pop().code
            self.emit(Opcode.MULTIPLY_ADD, counter, zero, zero, zero, *body)
            self.emit(Opcode.REPEAT, -len(body), counter, limit, 0)

    def when(self, *conditions: Condition | bool) -> Iterable[None]:
        """Implement `Emitter.when`, with a branch only if the bounds leave the answer open."""
        margins = []
        for condition in conditions:
            if not isinstance(condition, Condition):
                if not condition:
                    return ()
            elif highest(condition.margin) < 0:
                return ()
            elif lowest(condition.margin) < 0:
                margins.append(condition.margin)
        return self._branch(margins) if margins else (None,)

    def _branch(self, margins: list[Size]) -> Iterator[None]:
        least = self.register(functools.reduce(smaller, margins))
        self._scopes.append(_Scope([], {}))
        yield
        body = self._scopes.pop().code
        self.emit(Opcode.SKIP, INSTRUCTION_LENGTH + len(body), least, 0, 0, *body)


def _wrapped(number: int) -> int:
    """Return the number as an int64 holds it."""
    return (number + 2**63) % 2**64 - 2**63
