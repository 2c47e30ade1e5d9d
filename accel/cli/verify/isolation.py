"""Run each node on the reference's own inputs, so that no node inherits another's rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...delegate.api import Delegate
from ...ops.core.buffers import Array
from ..common.runtime import LITERT, Interpreter
from ..common.session import Session

if TYPE_CHECKING:
    from .model_file import ModelFile

# A loop's body is checked twice, since its state often starts at zero, which would hide a fault.
_LOOP_ITERATIONS = 2


class Result(NamedTuple):
    """One output of a node, from the delegate and from the reference."""

    node: dict[str, Any]
    tensor: int
    name: str
    got: Array
    want: Array
    subgraph: int = 0


@dataclass
class Isolation:
    file: ModelFile
    kernels: str
    delegate: Callable[[], Delegate]
    threads: int

    def results(self, inputs: list[Array], subgraph: int = 0) -> Iterator[Result]:
        """Yield the outputs of a subgraph's nodes, in order.

        A node that calls a hybrid subgraph yields the results of that subgraph's nodes instead.
        """
        # The whole subgraph runs once on the reference, which gives every node its inputs.
        uncut = _after_running(self._reference(subgraph, keeps_tensors=True), inputs)
        nodes = uncut._get_ops_details()
        calls = self.file.hybrid_calls(subgraph)
        values = dict(readable(uncut, self.file.activations(subgraph)))
        results = (t for node in nodes if node["index"] not in calls for t in node["outputs"])
        compared = [index for index, _ in readable(uncut, results)]
        content = self.file.cut_apart(subgraph, values, compared)
        delegated = Session(LITERT.create(content, self.delegate(), self.threads, self.kernels))
        reference = Session(LITERT.create(content, kernels=self.kernels))
        fed = [*inputs, *values.values()]
        got = dict(readable(_after_running(delegated, fed), compared))
        want = dict(readable(_after_running(reference, fed), compared))
        names = {tensor["index"]: tensor["name"] for tensor in uncut.get_tensor_details()}
        for node in nodes:
            if node["index"] in calls:
                for callee, arguments in self._calls(uncut, node, calls[node["index"]]):
                    yield from self.results(arguments, callee)
            for at in node["outputs"]:
                if at in want:
                    yield Result(node, at, names[at], got.get(at, np.empty(0)), want[at], subgraph)

    def _reference(self, number: int, keeps_tensors: bool = False) -> Session:
        content = self.file.starting_at(number)
        return Session(LITERT.create(content, kernels=self.kernels, keeps_tensors=keeps_tensors))

    def _calls(
        self, uncut: Interpreter, node: dict[str, Any], callees: list[int]
    ) -> list[tuple[int, list[Array]]]:
        """Return the subgraphs that the node runs, each with its inputs.

        There are none if they cannot run without their caller, as when they use its variables.
        """
        calls: list[tuple[int, list[Array]]] = []
        with contextlib.suppress(ValueError, RuntimeError):
            inputs = [uncut.get_tensor(index) for index in node["inputs"]]
            if node["op_name"] == "WHILE":
                condition, body = map(self._reference, callees)
                while len(calls) < _LOOP_ITERATIONS and condition.infer(inputs)[0].all():
                    following = body.infer(inputs)
                    calls.append((callees[1], inputs))
                    inputs = following
            else:
                callee = callees[0]
                if node["op_name"] == "IF":
                    predicate, *inputs = inputs
                    callee = callees[0 if predicate.all() else 1]
                self._reference(callee).infer(inputs)  # This raises if the callee cannot run alone.
                calls.append((callee, inputs))
        return calls


def _after_running(session: Session, inputs: list[Array]) -> Interpreter:
    session.feed(inputs)
    session.invoke()
    return session.interpreter


def readable(interpreter: Interpreter, indices: Iterable[int]) -> Iterator[tuple[int, Array]]:
    """Yield the index and value of each tensor that can be read.

    Reading a resource's handle would crash the runtime, so tensors of objects are skipped.
    """
    objects = {
        item["index"] for item in interpreter.get_tensor_details() if item["dtype"] is np.object_
    }
    for index in (int(index) for index in indices if index not in objects):
        with contextlib.suppress(ValueError):  # The runtime refuses to read an empty tensor.
            yield index, interpreter.get_tensor(index)
