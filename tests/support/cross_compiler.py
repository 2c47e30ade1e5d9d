"""Under emulation, let a native Python compile the kernels: it is some twenty times faster.

The object code is the same, since the target machine never depends on the compiling host.
TFLITE_ACCEL_TEST_COMPILER names the native Python. Run as a script, this is the server.
"""

import functools
import os
import pickle
import subprocess
import sys

from tflite_accel.jit import building, helper_pool

VARIABLE = "TFLITE_ACCEL_TEST_COMPILER"


@functools.cache
def _server():
    command = [os.environ[VARIABLE], __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _compile_remotely(variant, symbol):
    pickle.dump((variant, symbol), _server().stdin)
    _server().stdin.flush()
    return pickle.load(_server().stdout)


def install():
    if os.environ.get(VARIABLE):
        helper_pool.MAX_HELPERS = 0  # Helpers would be emulated.
        building.compile_object = _compile_remotely


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        pickle.dump(building.compile_object(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
