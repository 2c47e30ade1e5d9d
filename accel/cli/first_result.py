"""A script that gets a model's first result, then prints its peak memory in KiB.

It imports only what an application would, so `bench` runs it by path and not as a module.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def main(module: str, model: str, kernels: str, threads: int, options: Any) -> None:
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
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.tensor(detail["index"])().fill(1)
    interpreter.invoke()
    # `getrusage` would count the parent's memory too.
    print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
