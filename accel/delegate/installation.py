"""Describe this installation, so that a program with no Python can start it."""

import importlib.util
import os
import site
import sys
import sysconfig
from typing import NamedTuple

from ..jit.python import python_path

# The delegate and its compiler import these.
_PACKAGES = "tflite_accel", "numpy", "platformdirs", "numba", "llvmlite", "tqdm"


class Installation(NamedTuple):
    executable: str  # Python finds its standard library and its virtual environment from this.
    libpython: str
    # Python starts isolated from the host's environment, and so may not find these by itself.
    package_folders: list[str]
    user_site: str  # This is empty unless `pip install --user` has put something on the path.

    def is_same_environment(self, other: "Installation") -> bool:
        """Whether the two are one Python, perhaps by two names, such as python and python3."""
        mine, theirs = ((os.path.dirname(i.executable), i.libpython) for i in (self, other))
        return mine == theirs


def current() -> Installation | None:
    """Return this process's installation. A frozen program has none that another could start."""
    executable = python_path()
    if not executable:
        return None
    user_site = site.USER_SITE if site.USER_SITE and site.USER_SITE in sys.path else ""
    return Installation(_versioned(executable), _libpython(), _package_folders(), user_site)


def _versioned(executable: str) -> str:
    """Prefer a name such as python3.11, which goes away if another version takes its place."""
    folder = os.path.dirname(os.path.abspath(executable))
    versioned = os.path.join(folder, "python{}.{}".format(*sys.version_info))
    is_same = os.path.exists(versioned) and os.path.samefile(versioned, executable)
    return versioned if is_same else os.path.abspath(executable)


def _libpython() -> str:
    """Return the path of Python's shared library, or the path that it will have once installed.

    Debian's and conda's executables are linked statically, and the library is a separate file. A
    Python that was built elsewhere and then unpacked may have a LIBDIR that does not exist.
    """
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    unpacked = os.path.join(sys.base_exec_prefix, "lib", name)
    configured = os.path.join(sysconfig.get_config_var("LIBDIR") or "", name)
    return unpacked if os.path.exists(unpacked) else configured


def _package_folders() -> list[str]:
    """Return the entries of `sys.path` that our packages come from, in their order."""
    origins = filter(None, map(_origin, _PACKAGES))
    used = {os.path.dirname(os.path.dirname(os.path.abspath(origin))) for origin in origins}
    entries = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    return [entry for entry in dict.fromkeys(entries) if entry in used]


def _origin(package: str) -> str | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # The program has blocked or replaced the package.
        return None
    return spec.origin if spec else None
