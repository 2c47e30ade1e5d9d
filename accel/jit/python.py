"""Find the Python executable of this installation."""

import os
import sys
from pathlib import Path


def python_path() -> str | None:
    """Return a Python to start, if there is one.

    Under uWSGI, and in other programs that embed Python, `sys.executable` is that program.
    """
    if hasattr(sys, "frozen"):
        return None
    beside_library = Path(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    paths = Path(sys.executable or ""), beside_library
    pythons = (p for p in paths if p.name.startswith("python") and os.access(p, os.X_OK))
    return next(map(str, pythons), None)
