"""The line with which a program ends under `tflite-accel exec`, if no model got the delegate.

Any Python from 3.6 on imports this as a top-level module, with or without our package.

The outermost Python speaks for all the processes that it starts or forks. Those leave their notes
in a temporary file, which exists only once one of them has something to say.
"""

import atexit
import os
import sys

# It holds the outermost Python's process ID, a space, and the path of the temporary file.
_VARIABLE = "TFLITE_ACCEL_EXEC_NOTES"
_MAX_NOTES = 32
_MAX_FILE_BYTES = 1 << 16
_REACHED, _MISSED = "+", "-"  # Each note starts with one of these.
# These packages have a runtime of their own built in, and take no delegate.
_CLOSED_HOSTS = {
    "litert_lm": "LiteRT-LM",
    "mediapipe": "MediaPipe",
    "tflite_support": "the TensorFlow Lite Task Library",
}

_notes: "list[str]" = []
_outermost = ""
_path = ""


def begin(options_json: str) -> None:
    global _outermost, _path
    folder = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    own = f"{os.getpid()} {folder}/tflite-accel-exec-{os.urandom(16).hex()}"
    _outermost, _, _path = os.environ.setdefault(_VARIABLE, own).partition(" ")
    atexit.register(_end, options_json)


def cancel() -> None:
    atexit.unregister(_end)


def note(is_reached: bool, text: str) -> None:
    # Names come from users' files, so they must neither break the line nor drive the terminal.
    line = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    line = (_REACHED if is_reached else _MISSED) + line
    if line in _notes or sum(other[0] == line[0] for other in _notes) >= _MAX_NOTES:
        return
    _notes.append(line)
    if _outermost != str(os.getpid()):
        _leave_for_outermost(line)


def _leave_for_outermost(line: str) -> None:
    try:
        os.kill(int(_outermost), 0)  # If it has ended, nobody would remove the file.
    except PermissionError:  # It lives, but this process has dropped its privileges.
        pass
    except (OSError, ValueError):
        return
    try:
        with open(_path, "a", encoding="utf-8", opener=_open_privately) as file:
            if file.tell() < _MAX_FILE_BYTES:
                file.write(line + "\n")
    except OSError:
        pass


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _end(options_json: str) -> None:
    for module, host in _CLOSED_HOSTS.items():
        if sys.modules.get(module):
            note(False, f"it cannot reach {host}, which has a runtime of its own built in")
    if _outermost != str(os.getpid()):
        return
    notes = sorted({*_notes, *_take_others_notes()})
    if notes or not _is_a_launchers_one_liner():
        summary = _summary(notes, options_json)
        try:  # Text that stayed in the stream's buffer would change the exit status.
            if summary:
                sys.stderr.flush()
                os.write(sys.stderr.fileno(), f"tflite-accel: {summary}\n".encode())
        except Exception:  # Standard error is closed or full.
            pass


def _is_a_launchers_one_liner() -> bool:
    """Whether this is a `python -c` in a script that `exec` has started, and not the program."""
    try:
        with open(f"/proc/{os.getppid()}/environ", "rb") as environment:
            return sys.argv[:1] == ["-c"] and b"TFLITE_ACCEL_EXEC_OPTIONS=" in environment.read()
    except OSError:
        return False


def _take_others_notes() -> "list[str]":
    try:
        with open(_path, encoding="utf-8", errors="replace", opener=_open_privately) as file:
            lines = file.read().splitlines()
        os.unlink(_path)
    except OSError:
        return []
    return lines


def _summary(notes: "list[str]", options_json: str) -> str:
    import json

    reached = [line[1:] for line in notes if line.startswith(_REACHED)]
    missed = [line[1:] for line in notes if line.startswith(_MISSED)]
    options = {key.replace("_", "-"): value for key, value in json.loads(options_json).items()}
    severity = options.get("logging-severity", "warning").strip().lower()
    if severity in ("error", "fatal") or (reached and severity == "warning"):
        return ""
    if reached:
        return "; ".join(["exec gave the delegate to " + ", ".join(reached), *missed])
    return "exec gave the delegate to no model: " + ("; ".join(missed[:3]) or _guess_cause())


def _guess_cause() -> str:
    try:
        with open("/proc/self/maps", "rb") as maps:
            if b"/libtensorflowlite" in maps.read():
                return "TensorFlow Lite's library was loaded, but ctypes made no interpreter"
    except OSError:
        pass
    return "it saw none loaded by Interpreter, CompiledModel or the C library"
