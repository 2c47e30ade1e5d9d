"""Runs as each Python starts under `tflite-accel exec`, so even Python 2 must parse it."""

import os
import sys

_OPTIONS = os.environ.get("TFLITE_ACCEL_EXEC_OPTIONS")
_FOLDER = os.path.normpath(os.path.dirname(__file__))

if __name__ == "sitecustomize":
    if _OPTIONS and sys.version_info >= (3, 6):
        import _tflite_accel_hook
        import _tflite_accel_summary

        _tflite_accel_summary.begin(_OPTIONS)
        _tflite_accel_hook.install_on_demand(_OPTIONS)

    # Import the program's own sitecustomize, which ours hides. If it has none, `site` expects
    # the ImportError.
    sys.path[:] = [entry for entry in sys.path if os.path.normpath(entry) != _FOLDER]
    _alive = sys.modules.pop(__name__)  # Python 2 empties a module that nothing refers to
    import sitecustomize  # noqa: F401
