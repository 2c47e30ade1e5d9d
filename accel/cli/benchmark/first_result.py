"""A script that gets a model's first result, then prints its peak memory in KiB.

It imports only what an application would, so `bench` runs it by path and not as a module.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def main(
    module: str, model: str, kernels: str, threads: int, options: Any, subgraph: int, inputs: Any
) -> None:
    """Run the model once. `inputs` pairs each input's tensor index with its shape."""
    runtime = importlib.import_module(module)
    delegates = None
    if options is not None:
        delegates = [importlib.import_module("tflite_accel").Delegate(options)]
    interpreter = runtime.Interpreter(
        model,
        num_threads=threads,
        experimental_delegates=delegates,
        experimental_op_resolver_type=runtime.OpResolverType[kernels],
    )
    native = interpreter._interpreter
    # The resizing and the allocation follow `Session.allocate`, which explains False and -1.
    for index, shape in inputs:
        if native.TensorSize(index, subgraph).tolist() != shape:
            native.ResizeInputTensor(index, np.array(shape, np.int32), False, subgraph)
    native.AllocateTensors(subgraph or -1)
    for index, shape in inputs:
        native.SetTensor(index, np.ones(shape, native.TensorType(index, subgraph)), subgraph)
    native.Invoke(subgraph)
    # VmHWM is the peak resident size. `getrusage` would count the parent's memory too.
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
