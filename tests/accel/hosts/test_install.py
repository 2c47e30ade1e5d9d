"""Which interpreters `install` reaches, and that `uninstall` leaves no trace."""

import copy
import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from oracle import RUNTIME_NAME, left_to_runtime, runtime
from processes import in_child, own_process
from samples import checker, whole_model

from tflite_accel import Delegate, install, uninstall
from tflite_accel.system import host

pytestmark = pytest.mark.native

MODEL = whole_model()
verify = checker(MODEL)
MODULE = f"{RUNTIME_NAME}.interpreter"


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    uninstall()


def partitions(interpreter):
    """Count our partitions. XNNPACK adds its own only at the first allocation."""
    return [node["op_name"] for node in interpreter._get_ops_details()].count("DELEGATE")


def is_reached(cls=runtime.Interpreter, **settings):
    return partitions(cls(model_content=MODEL, **settings)) == 1


@pytest.fixture
def unimported(monkeypatch):
    """The next import runs the runtime's module again, and makes new classes."""
    monkeypatch.setattr(sys.modules[RUNTIME_NAME], "interpreter", runtime)
    monkeypatch.delitem(sys.modules, MODULE)
    yield
    sys.modules.pop(MODULE, None)


def test_classes_from_before_with_any_arguments(tmp_path):
    class Subclass(runtime.Interpreter):
        def __init__(self, content):
            super().__init__(None, content, [], 2)

    alias, path = runtime.Interpreter, tmp_path / "model.tflite"
    path.write_bytes(MODEL)
    install()
    for interpreter in (
        alias(str(path)),
        Subclass(MODEL),
        runtime.InterpreterWithCustomOps([lambda _resolver: None], model_content=MODEL),
    ):
        assert partitions(interpreter) == 1 and left_to_runtime(interpreter) == []
        verify(interpreter)


def test_a_later_import_and_a_reload(unimported):
    install()
    module = importlib.import_module(MODULE)
    first = module.Interpreter
    assert first is not runtime.Interpreter
    assert type(module.__loader__) is type(module.__spec__.loader) is type(runtime.__loader__)
    assert importlib.reload(module).Interpreter is not first
    assert is_reached(runtime.Interpreter) and is_reached(module.Interpreter)
    assert is_reached(first, experimental_op_resolver_type=module.OpResolverType.AUTO)


@pytest.mark.parametrize("is_found_first", [False, True])
def test_a_lazy_import(unimported, is_found_first):
    if not is_found_first:
        install()
    spec = importlib.util.find_spec(MODULE)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    module = sys.modules[MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    install()
    assert "Interpreter" not in object.__getattribute__(module, "__dict__")
    assert is_reached(module.Interpreter)


def test_an_import_that_another_thread_has_begun(unimported):
    begun, resume = threading.Event(), threading.Event()

    def pause(frame, *_):
        if frame.f_globals.get("__name__") == MODULE and not begun.is_set():
            begun.set()
            resume.wait(0.3)

    with ThreadPoolExecutor(1, initializer=sys.setprofile, initargs=[pause]) as pool:
        importing = pool.submit(importlib.import_module, MODULE)
        assert begun.wait(60)
        install()
        resume.set()
    assert is_reached(importing.result().Interpreter)


def test_uninstall_undoes_any_number_of_installs():
    before = runtime.Interpreter.__init__, list(sys.meta_path)
    install()
    install()
    earlier = runtime.Interpreter(model_content=MODEL)
    uninstall()
    uninstall()
    assert (runtime.Interpreter.__init__, sys.meta_path) == before
    assert not is_reached() and partitions(earlier) == 1
    verify(earlier)


@own_process
def test_a_patch_on_top_of_ours_stays():
    install()
    ours = runtime.Interpreter.__init__
    runtime.Interpreter.__init__ = theirs = lambda *given, **named: ours(*given, **named)
    uninstall()
    assert runtime.Interpreter.__init__ is theirs and not is_reached()
    install()
    assert is_reached()


def test_the_latest_good_options_count(caplog):
    install(number_of_threads=2)
    install(number_of_threads=3)
    with pytest.raises(ValueError, match="unknown option 'thread'"):
        install(thread=4)
    with caplog.at_level("INFO", "tflite_accel"):
        assert is_reached()
    assert "threads 3: claimed 2 of 2" in caplog.text


def test_the_log_names_each_model_before_its_nodes(tmp_path, caplog):
    (path := tmp_path / "model.tflite").write_bytes(MODEL)
    install()
    with caplog.at_level("INFO", "tflite_accel"):
        runtime.Interpreter(str(path))
    assert caplog.messages[0] == f"{path} gets the delegate" and "claimed" in caplog.messages[1]


def test_a_bad_option_installs_nothing():
    with pytest.raises(ValueError, match="number-of-threads"):
        install(number_of_threads=-1)
    assert not is_reached()


def test_an_unsupported_platform_is_only_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(
        host, "require_supported_platform", mock.Mock(side_effect=RuntimeError("!"))
    )
    install()
    assert not is_reached()
    assert "without the delegate: !" in caplog.text


@pytest.mark.parametrize("resolver", ["AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"])
@pytest.mark.parametrize("threads", [None, 1, 2])
def test_it_takes_the_threads_that_the_runtime_would(caplog, threads, resolver):
    install()
    with caplog.at_level("INFO", "tflite_accel"):
        kind = runtime.OpResolverType[resolver]
        assert is_reached(num_threads=threads, experimental_op_resolver_type=kind)
    uses_eigen = RUNTIME_NAME == "tflite_runtime" and resolver != "AUTO"
    unasked = min(4, host.usable_cores()) if uses_eigen else 1
    assert f"threads {threads or unasked}:" in caplog.text


def test_an_interpreter_with_a_delegate_is_left_alone(tmp_path):
    install(serialize_to_dot=tmp_path / "installed.dot")
    own = Delegate()
    interpreter = runtime.Interpreter(None, MODEL, [own])
    verify(interpreter)
    assert len(own.report().partitions) == 1 and os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_interpreters_for_debugging_are_left_alone():
    install()
    assert not is_reached(experimental_op_resolver_type=runtime.OpResolverType.BUILTIN_REF)
    assert not is_reached(experimental_preserve_all_tensors=True)


class Portable(runtime.Interpreter):
    """This is the usual way to make an interpreter that can be pickled."""

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "_interpreter"}

    def __setstate__(self, state):
        self.__init__(model_content=state["_model_content"])


def test_pickling_and_copying_are_as_before():
    install()
    assert pickle.loads(pickle.dumps(runtime.Interpreter)) is runtime.Interpreter
    assert partitions(pickle.loads(pickle.dumps(Portable(model_content=MODEL)))) == 1
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match=r"cannot pickle .*InterpreterWrapper"):
            duplicate(runtime.Interpreter(model_content=MODEL))


@own_process
def test_threads_and_a_fork():
    def use(_=None):
        interpreter = runtime.Interpreter(model_content=MODEL, num_threads=2)
        assert partitions(interpreter) == 1
        verify(interpreter)
        return interpreter

    install()
    with ThreadPoolExecutor(4) as pool:
        inherited, *_ = pool.map(use, range(8))
    in_child(lambda: (verify(inherited), use()))


@pytest.mark.skipif(bool(importlib.util.find_spec("tflite_runtime")), reason="it is installed")
class TestLiteRtAsTfliteRuntime:
    @pytest.fixture(autouse=True)
    def _forgotten(self):
        install()
        yield
        for name in [name for name in sys.modules if name.startswith("tflite_runtime")]:
            del sys.modules[name]

    def test_each_spelling_gives_litert(self):
        import tflite_runtime.interpreter as aliased
        from tflite_runtime import __version__, interpreter
        from tflite_runtime.interpreter import Interpreter

        assert aliased is interpreter is runtime and runtime.__spec__.name == MODULE
        assert __version__ == sys.modules[RUNTIME_NAME].__version__ and is_reached(Interpreter)
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("tflite_runtime.missing")
        assert importlib.metadata.version("tflite-runtime") == __version__

    def test_the_real_one_comes_first(self, tmp_path, monkeypatch):
        (tmp_path / "tflite_runtime.py").write_text("IS_REAL = True")
        monkeypatch.syspath_prepend(tmp_path)
        assert importlib.import_module("tflite_runtime").IS_REAL

    def test_not_beside_tensorflow(self, tmp_path, monkeypatch):
        (tmp_path / "tensorflow.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        assert not importlib.util.find_spec("tflite_runtime")

    def test_not_after_uninstall(self):
        uninstall()
        assert not importlib.util.find_spec("tflite_runtime")
