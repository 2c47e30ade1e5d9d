"""The command line where only the delegate's own dependencies are installed."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import Result, assert_refused

from tflite_accel.cli import commands, main

pytestmark = pytest.mark.native
ROOT = Path(__file__).parents[3]
HIDDEN = [*commands.LEFT_OUT, "llvmlite"]


def in_smallest(*arguments):
    hiding = f"import sys; sys.modules.update(dict.fromkeys({HIDDEN}))"
    words = [sys.executable, "-c", f"{hiding}; from tflite_accel.cli import main; main()"]
    child = subprocess.run([*words, *arguments], capture_output=True, text=True)
    return Result(child.returncode, child.stdout, child.stderr)


def test_exec_info_and_the_help_work(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert in_smallest("exec", "-o", "number-of-threads=2", "echo", "-n", "hi") == (0, "hi", "")
    assert Path(json.loads(in_smallest("info", "--json").out)["library_path"]).exists()
    assert "cache folder" in in_smallest("info").out
    assert "compile" in in_smallest("--help").out


@pytest.mark.parametrize(
    "name", ["run", "verify", "bench", "profile", "inspect", "compile", "check"]
)
def test_another_command_says_what_to_install(name):
    assert_refused(in_smallest(name, "model.tflite"), "pip install click matplotlib numba pillow")


def test_the_advice_names_all_that_the_manual_leaves_out():
    tomllib = pytest.importorskip("tomllib")
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    manual = (ROOT / "docs/setup.md").read_text()
    smallest = re.search(r"pip install --no-deps \S+ ([\w -]+)", manual)[1].split()
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in needed}
    assert names == {*smallest, *commands.LEFT_OUT.values()}


def test_exec_imports_no_other_command():
    script = "import os, sys; os.execvpe = lambda *_: print(*sys.modules)"
    script += "; from tflite_accel.cli import main; main(['exec', 'true'])"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if ".commands." in name] == ["tflite_accel.cli.commands.exec"]
    assert {*loaded}.isdisjoint(HIDDEN)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["frob"], "No such command 'frob'"),
        (["--frob"], "No such option '--frob'"),
        (["info", "--frob"], "--frob"),
        (["exec", "--frob", "no-such-command"], "--frob"),
        (["exec", "-o"], "expected one argument"),
    ],
)
def test_a_wrong_word_gets_one_line(capsys, words, cause):
    with pytest.raises(SystemExit) as ending:
        main(words)
    assert_refused(Result(ending.value.code, *capsys.readouterr()), cause)
