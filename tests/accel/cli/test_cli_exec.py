"""`tflite-accel exec`, on programs that know nothing of us."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import Result, assert_refused, save, small_network
from oracle import RUNTIME_NAME, random_inputs, reference, run
from processes import TIMEOUT

from tflite_accel.cli import main
from tflite_accel.hosts import startup

pytestmark = pytest.mark.native

EXEC = [sys.executable, "-m", "tflite_accel", "exec"]
APPLICATION = f"""
import multiprocessing, subprocess, sys
import numpy as np

def infer(name):
    from {RUNTIME_NAME}.interpreter import Interpreter
    interpreter = Interpreter("model.tflite")
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.load("input.npy"))
    interpreter.invoke()
    np.save(name, interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name == "subprocess":
            subprocess.run([sys.executable, __file__, "child"], check=True)
        elif name in ("fork", "spawn"):
            worker = multiprocessing.get_context(name).Process(target=infer, args=[name])
            worker.start()
            worker.join()
        else:
            infer(name)
"""


def launch(*words, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    words = list(map(str, words))
    child = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    return Result(child.returncode, child.stdout, child.stderr)


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Set the application up in the current folder, and return the reference's output."""
    monkeypatch.chdir(tmp_path)
    model = small_network()
    save(tmp_path, model)
    Path("app.py").write_text(APPLICATION)
    inputs = random_inputs(reference(model))
    np.save("input.npy", *inputs)
    return run(reference(model), inputs)[0]


@pytest.fixture
def bare_python(tmp_path):
    """Return the Python of another virtual environment, with nothing installed."""
    assert launch(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare").status == 0
    return tmp_path / "bare/bin/python"


def test_a_script_and_its_children_give_the_references_bytes(expected):
    options = "-o", "logging-severity=info", "-o", "number-of-threads=2"
    ways = "fork", "parent", "spawn", "subprocess"
    result = launch(*EXEC, *options, "--", sys.executable, "app.py", *ways)
    assert result.status == 0 and result.err.count("threads 2: claimed 3 of 3") == 4, result.err
    for name in ("fork", "parent", "spawn", "child"):
        assert np.load(f"{name}.npy").tobytes() == expected.tobytes()
    if RUNTIME_NAME == "ai_edge_litert":  # XNNPACK rounds differently.
        launch(sys.executable, "app.py", "stock")
        assert np.load("stock.npy").tobytes() != expected.tobytes()


def test_the_command_takes_over_the_process():
    script = 'echo $$ "$@"; cat; exit 7'
    words = [*EXEC, "sh", "-c", script, "sh", "-o", "--", "--help", os.fsdecode(b"\xff")]
    child = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    output, _ = child.communicate(b"input", TIMEOUT)
    assert (child.returncode, output) == (7, b"%d -o -- --help \xff\ninput" % child.pid)


def test_signals_and_the_environment_are_as_without_us():
    def seen(*prefix):
        script = "grep '^Sig[IB]' /proc/self/status; env; kill -PIPE $$"
        ignoring = "sh", "-c", 'trap "" HUP INT; unset LC_ALL LC_CTYPE; exec "$@"', "sh"
        result = launch(*ignoring, *prefix, "sh", "-c", script, LANG="C")
        assert result.status == -signal.SIGPIPE
        return set(result.out.splitlines())

    changed = {line.partition("=")[0] for line in seen() ^ seen(*EXEC, "--")}
    assert changed == {"PYTHONPATH", startup.OPTIONS_VARIABLE}


STARTUP = "import sys; print(sys.path, getattr(sys.modules.get('sitecustomize'), '__file__', 0))"


@pytest.mark.parametrize("own", ["print('mine')", "import missing_module", None])
def test_the_programs_sitecustomize_and_path_are_intact(tmp_path, own):
    if own:  # Our own Python runs it too.
        (tmp_path / "sitecustomize.py").write_text(f"import sys\nif sys.argv[0] == '-c': {own}")
    path = os.pathsep.join(filter(None, [own and str(tmp_path), os.environ.get("PYTHONPATH")]))
    program = sys.executable, "-c", STARTUP
    quiet = "-o", "logging-severity=error"
    assert launch(*EXEC, *quiet, *program, PYTHONPATH=path) == launch(*program, PYTHONPATH=path)


def test_every_python_here_starts_as_before_and_loads_only_the_hook(bare_python):
    """The other Pythons are looked for beside this one, as pyenv lays them out."""
    others = Path(sys.base_prefix).parent.glob("[23].*/bin/python")
    script = 'code=$1; shift; for python; do "$python" -c "$code" 2>&1; done'
    ours = ["_tflite_accel_hook", "_tflite_accel_summary", "atexit"]
    code = f"{STARTUP}; print(sorted(set(sys.modules) - set({ours})))"
    program = "sh", "-c", script, "sh", code, sys.executable, bare_python, *others
    assert launch(*EXEC, *program) == launch(*program)


def test_a_python_without_us_warns_once_and_runs(tmp_path, bare_python, expected):
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    for name in (RUNTIME_NAME, "numpy"):
        folder = Path(importlib.util.find_spec(name).origin).parent
        for each in folder.parent.glob(f"{name}*"):
            (packages / each.name).symlink_to(each)
    only_ours = 'PYTHONPATH=${PYTHONPATH%%:*} exec "$@"'
    result = launch(*EXEC, "sh", "-c", only_ours, "sh", bare_python, "app.py", "one", "two")
    (line,) = (line for line in result.err.splitlines() if not line.startswith("INFO:"))
    assert str(bare_python) in line and "No module named 'tflite_accel'" in line
    np.testing.assert_allclose(np.load("two.npy").astype(int), expected, atol=3)


def test_the_program_and_our_commands_have_the_last_word(expected):
    program = "import app, tflite_accel as t; {}; app.infer('result')"
    script = '"$0" -c "$1"; "$0" -c "$2"; "$0" -m tflite_accel bench model.tflite --rounds 1'
    calls = "t.install(logging_severity='info', number_of_threads=2)", "t.uninstall()"
    options = "-o", "logging-severity=info", "-o", "number-of-threads=3"
    result = launch(
        *EXEC, *options, "sh", "-c", script, sys.executable, *map(program.format, calls)
    )
    assert result.status == 0, result.err
    assert result.err.count("claimed") == result.err.count("threads 2: claimed") == 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Missing argument"),
        (["--"], "Missing argument"),
        (["--", "no-such-command"], "cannot run 'no-such-command': No such file"),
        (["--", ""], "cannot run ''"),
        (["--", __file__], "Permission denied"),
        (["-o", "threads", "--", "no-such-command"], "is not KEY=VALUE"),
        (["-o", "threads=2", "--", "no-such-command"], "unknown option 'threads'"),
    ],
)
def test_refusals(capsys, words, cause):
    with pytest.raises(SystemExit) as ending:
        main(["exec", *words])
    assert_refused(Result(ending.value.code, *capsys.readouterr()), cause)
    assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN
