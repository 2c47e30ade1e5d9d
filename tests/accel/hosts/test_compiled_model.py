"""LiteRT's `CompiledModel` gets the delegate on the CPU, and does all that it did without."""

import ctypes
import gc
import logging
import math
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from command_line import save, small_network
from control_flow import apply, streaming, unknown_shape
from models import Model, random_values
from no_compiler import without_compiler
from oracle import RUNTIME_NAME, assert_same, random_inputs, reference, run
from processes import call, command, execute, in_child
from samples import SHAPE, pointwise, shared_weights, split_model, whole_model

import tflite_accel
from tflite_accel import install, uninstall
from tflite_accel.cache.subgraphs import CachedSubgraph
from tflite_accel.delegate import callbacks
from tflite_accel.delegate.state import DelegateState
from tflite_accel.hosts import accelerator, outcomes

pytestmark = pytest.mark.native
if RUNTIME_NAME != "ai_edge_litert":
    pytest.skip("this runtime has no CompiledModel", allow_module_level=True)
litert = pytest.importorskip("ai_edge_litert.compiled_model")

MODEL = whole_model()
GPU_OR_CPU = litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU
load = litert.CompiledModel.from_buffer  # This is bound before `install`, as a program's may be.


@pytest.fixture(autouse=True)
def installed():
    outcomes.failed.cache_clear()
    install()
    yield
    uninstall()


@pytest.fixture
def causes(caplog):
    """Give a function that lists each warning's cause. A long compile's warning has none."""
    warnings = lambda: (each for each in caplog.records if each.levelname == "WARNING")  # noqa: E731
    return lambda: [each.getMessage().partition(": ")[2] for each in warnings() if ": " in each.msg]


@pytest.fixture
def spoil(monkeypatch):
    """Give a function that makes each new plan fail."""
    return lambda: monkeypatch.setattr(CachedSubgraph, "plans", fail)


def fail(*_):
    raise MemoryError("no room")


def on_cpu(**settings):
    return litert.Options(cpu_options=litert.CpuOptions(**settings))


def partitions(model):
    """Return the reports of the partitions that run a model, if it has the delegate."""
    delegate = getattr(model._model, "delegate", None)
    return delegate.report().partitions if delegate else ()


def read(buffer):
    details = buffer.get_tensor_details()
    values = buffer.read(math.prod(details["shape"]), np.dtype(details["dtype"]))
    return values.reshape(details["shape"])


def infer(model, inputs, signature=0):
    """Run a model in new buffers, after resizing its inputs, and return its outputs."""
    for number, value in enumerate(inputs):
        model.resize_input_tensor(number, value.shape, signature, strict=False)
    sources, results = model.create_input_buffers(signature), model.create_output_buffers(signature)
    for buffer, value in zip(sources, inputs, strict=True):
        buffer.write(value)
    model.run_by_index(signature, sources, results)
    return [*map(read, results)]


def verify(model, content=MODEL, inputs=None):
    inputs = inputs or random_inputs(reference(content))
    assert_same(infer(model, inputs), run(reference(content), inputs))


def image(side):
    return [random_values(np.random.default_rng(side), (1, side, side, 16), "float32")]


def any_size():
    model = Model()
    source = unknown_shape(model, model.input(SHAPE, "float32"))
    return model.build(unknown_shape(model, pointwise(model, pointwise(model, source, 32))))


def test_a_file_gives_the_references_bytes_on_the_hosts_threads(tmp_path, causes):
    content = small_network()
    path = str(save(tmp_path, content))
    model = litert.CompiledModel.from_file(path, options=on_cpu(num_threads=2))
    verify(model, content)
    assert len(partitions(model)) == 1 and model.is_fully_accelerated() and not causes()
    assert model._model.delegate.report().threads == 2


def start_from(path):
    verify(tflite_accel.CompiledModel.from_file(path), Path(path).read_bytes())
    print("tflite_accel.graph.compile" in sys.modules)


def test_a_files_second_start_plans_nothing(tmp_path):
    path = str(save(tmp_path, MODEL))
    assert [call(start_from, path).stdout for _ in range(2)] == ["True\n", "False\n"]


def test_a_file_may_be_overwritten_and_is_closed_with_its_model(tmp_path, causes):
    path = save(tmp_path, any_size())
    with litert.CompiledModel.from_file(str(path)) as model:
        verify(model, any_size(), image(32))
        path.write_bytes(bytes(path.stat().st_size))
        verify(model, any_size(), image(5))
    gc.collect()
    assert path not in map(Path.resolve, Path("/proc/self/fd").iterdir()) and not causes()


def test_it_takes_the_options_of_the_latest_install():
    assert load(MODEL)._model.delegate.report().threads == 1
    install(number_of_threads=3)
    assert load(MODEL, options=on_cpu(num_threads=2))._model.delegate.report().threads == 3
    uninstall()
    assert not partitions(load(MODEL))


@pytest.mark.parametrize("mode", ["XNNPACK", "BUILTIN"])
def test_declined_nodes_stay_with_the_runtime(mode):
    model = load(split_model(), options=on_cpu(kernel_mode=litert.CpuKernelMode[mode]))
    verify(model, split_model())
    assert len(partitions(model)) == 2


def test_signatures_run_by_name_in_the_programs_own_memory(rng):
    content = shared_weights()
    model = load(content)
    for key, rows in [("1", 50), ("0", 1), ("1", 50)]:
        values = random_values(rng, (rows, 100), "float32")
        source = model.create_input_buffer_by_name(key, "x")
        source.write(values)
        memory = np.zeros(rows * 200 + 16, "float32")
        result = memory[-memory.ctypes.data % 64 // 4 :][: rows * 200].reshape(rows, 200)
        buffer = litert.TensorBuffer.create_from_host_memory(result)
        model.run_by_name(key, {"x": source}, {"y": buffer})
        assert_same([result], [reference(content).get_signature_runner(key)(x=values)["y"]])
    assert len(partitions(model)) == 2


def test_resizing(causes):
    model = load(any_size())
    for side in (5, 32, 7, 5):
        verify(model, any_size(), image(side))
    assert partitions(model) and not causes()


def test_an_input_of_indices_takes_a_buffer(rng, causes):
    graph = Model()
    table = graph.constant(random_values(rng, (9, 16), "float32"))
    operands = table, graph.input([4], "int32")
    content = graph.build(graph.add("GATHER", operands, graph.like(table, (4, 16)), "Gather"))
    model = load(content)
    verify(model, content, [np.int32([8, 0, 3, 3])])
    assert partitions(model) and not causes()


def test_an_output_whose_shape_follows_from_data_reaches_its_buffer(rng, causes):
    graph = Model()
    source, shape = graph.input((2, 6), "float32"), graph.input([2], "int32")
    reshaped = graph.add("RESHAPE", [source, shape], graph.like(source, (3, 4)))
    content = graph.build(apply(graph, "ADD", reshaped, reshaped))
    verify(load(content), content, [random_values(rng, (2, 6), "float32"), np.int32([3, 4])])
    assert causes() == ["the shape of an output follows from data"]


def test_one_buffer_may_be_an_input_and_an_output(rng, causes):
    graph = Model()
    source = graph.input((64, 64), "float32")
    turned = graph.add("TRANSPOSE", [source, graph.constant([1, 0], "int32")], graph.like(source))
    content = graph.build(apply(graph, "ADD", turned, 1))
    model, values = load(content), random_values(rng, (64, 64), "float32")
    buffers = model.create_input_buffers(0)
    buffers[0].write(values)
    model.run_by_index(0, buffers, buffers)
    assert_same([read(buffers[0])], [values.T + 1])
    assert causes() == ["the program gives one buffer as both an input and an output"]


def test_the_programs_environment_keeps_its_gpu_accelerator(monkeypatch):
    create, environments = litert._cm.CreateCompiledModelFromBuffer.__wrapped__, []

    def record(environment, content, **named):
        environments.append(environment)
        return create(environment, content, **named | {"hardware_accel": 1})  # There is no GPU.

    monkeypatch.setattr(litert, "_cm", mock.Mock(CreateCompiledModelFromBuffer=record))
    install()
    first = load(MODEL)
    shared = first.environment
    second, third = load(MODEL, GPU_OR_CPU, shared), load(MODEL, environment=shared)
    assert [bool(partitions(model)) for model in (first, second, third)] == [True, False, True]
    assert environments[1] is shared.capsule and third.environment is shared
    assert shared.options.runtime_path == str(Path(litert.__file__).parent)

    sources, results = second.create_input_buffers(0), second.create_output_buffers(0)
    shared.close()
    sources[0].write(*image(32))
    third.run_by_index(0, sources, results)
    assert_same([*map(read, results)], run(reference(MODEL), image(32)))
    with pytest.raises(ValueError, match="no longer valid"):
        load(MODEL, environment=shared)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kernel_mode": litert.CpuKernelMode.REFERENCE}, "the reference kernels"),
        ({"xnnpack_weight_cache_path": "weights"}, "XNNPACK's weight cache"),
    ],
)
def test_a_request_for_other_kernels_is_left_alone(settings, reason, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "tflite_accel")
    load(MODEL, options=on_cpu(**settings))
    assert caplog.messages == [f"a model is left alone: it asks for {reason}"]


def test_a_model_that_was_compiled_for_an_npu_is_left_alone(caplog):
    graph = Model()
    source = pointwise(graph, graph.input(SHAPE, "float32"))
    content = graph.build(graph.add_custom("DISPATCH_OP", [source], graph.like(source), b"\0"))
    caplog.set_level(logging.INFO, "tflite_accel")
    with_no_npu = sys.modules[litert.Environment.__module__]._env.CreateEnvironment()
    load(content, environment=litert.Environment(with_no_npu, None))
    assert caplog.messages[-1] == "a model is left alone: it was compiled for an NPU"


def test_a_failure_at_creation_warns_once(monkeypatch, causes):
    monkeypatch.setattr(DelegateState, "choose_nodes", fail)
    for _ in range(2):
        verify(load(MODEL))
    assert causes() == ["MemoryError: no room"]


def test_a_later_failure_moves_to_a_resized_spare(tmp_path, monkeypatch, spoil, causes):
    monkeypatch.chdir(tmp_path)
    model = litert.CompiledModel.from_file(save(tmp_path, any_size()).name)
    verify(model, any_size(), image(32))
    monkeypatch.chdir("/")
    spoil()
    for side in (5, 7):
        verify(model, any_size(), image(side))
    assert not partitions(model) and causes() == ["MemoryError: no room"]


@pytest.mark.hands_back
def test_with_its_file_replaced_a_partition_is_handed_back(tmp_path, spoil, causes):
    path = save(tmp_path, MODEL)
    model = litert.CompiledModel.from_file(str(path))
    save(tmp_path, small_network(), "other").replace(path)
    spoil()
    verify(model)
    assert causes() == ["no room"]


@pytest.mark.hands_back
def test_a_models_state_outlasts_a_failure(rng, spoil, causes):
    content = streaming(rng).build()
    model, expected = load(content), reference(content)
    for rows in (2, 2, 3, 2):
        inputs = [random_values(rng, (rows, 16), "float32")]
        assert_same(infer(model, inputs), run(expected, inputs))
        spoil()
    assert causes() == ["no room"]


def test_the_programs_own_faults_raise_as_before_and_keep_the_delegate(tmp_path, causes):
    def errors(model):
        faults = [
            lambda: litert.CompiledModel.from_file(str(tmp_path / "missing")),
            lambda: litert.CompiledModel.from_file(tmp_path),
            lambda: load(b"This is no model."),
            lambda: model.run_by_index(0, [], []),
            lambda: model.resize_input_tensor(0, [1]),
            lambda: model.create_input_buffers(7),
        ]
        for fault in faults:
            with pytest.raises((RuntimeError, TypeError)) as raised:
                fault()
            yield raised.type, str(raised.value).partition("\n")[0], raised.value.__context__

    model = load(MODEL)
    ours = [*errors(model)]
    uninstall()
    assert ours == [*errors(load(MODEL))]
    verify(model)
    assert partitions(model) and not causes()


def test_close_frees_the_delegate_and_leaves_the_buffers():
    gc.collect()
    before = len(callbacks._partitions)
    with load(MODEL) as model:
        delegate, (buffer,) = weakref.ref(model._model.delegate), model.create_input_buffers(0)
        assert len(callbacks._partitions) == before + 1
    assert delegate() is None and len(callbacks._partitions) == before
    buffer.write(*image(32))
    assert_same([read(buffer)], image(32))


def test_threads_take_turns_while_a_plan_is_made(monkeypatch, causes):
    plans, entries = CachedSubgraph.plans, []

    def slow_plans(*arguments):
        entries.append(threading.get_ident())
        time.sleep(0.05)  # This lets go of the GIL, as compiling does.
        return plans(*arguments)

    monkeypatch.setattr(CachedSubgraph, "plans", slow_plans)
    model = load(MODEL, options=on_cpu(kernel_mode=litert.CpuKernelMode.BUILTIN))
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(verify, [model] * 4)]
    assert len(entries) == 1 and not causes()


def make_models_side_by_side():
    """Make a model with us, one without and a fork's, each while ours has let go of the GIL."""
    signal.alarm(120)
    choose_nodes, is_claiming = DelegateState.choose_nodes, threading.Event()

    def slow_choose_nodes(*arguments):
        is_claiming.set()
        time.sleep(0.1)
        return choose_nodes(*arguments)

    DelegateState.choose_nodes = slow_choose_nodes
    install()
    left_alone = on_cpu(kernel_mode=litert.CpuKernelMode.REFERENCE)
    for meanwhile in (
        lambda: verify(load(MODEL, options=left_alone)),
        lambda: in_child(lambda: verify(load(MODEL))),
        lambda: verify(load(MODEL)),
        lambda: (uninstall(), verify(load(MODEL))),
    ):
        is_claiming.clear()
        with ThreadPoolExecutor() as pool:
            model = pool.submit(load, MODEL)
            is_claiming.wait()
            meanwhile()
        assert len(partitions(model.result())) == 1


def test_threads_make_models_at_the_same_time():
    call(make_models_side_by_side)


def test_ctrl_c_reaches_the_program(monkeypatch, causes):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(CachedSubgraph, "plans", interrupt)
        verify(load(MODEL))
    assert not causes()


def test_a_runtime_context_of_another_version_is_not_called():
    wrapped = []
    wrap = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(lambda *_: wrapped.append(1) or 0)
    for size, major, is_known in [(400, 2, False), (144, 1, False), (400, 1, True)]:
        context = accelerator._RuntimeContext(accelerator._Header(size, major), wrap_delegate=wrap)
        assert accelerator._create_delegate(context, None, None, None, None) == 0
        assert bool(wrapped) == is_known


def as_a_later_litert():
    """Have LiteRT refuse our accelerator, as it would if its major version were another."""
    accelerator._MAJOR_VERSION = 2
    install()
    for _ in range(2):
        model = load(MODEL)
        verify(model)
        assert not partitions(model)
    assert not tflite_accel.CompiledModel.from_buffer(MODEL).report().partitions


def test_with_an_unknown_interface_it_runs_without_us_and_says_so():
    log = call(as_a_later_litert).stderr
    (line,) = (line for line in log.splitlines() if line.startswith("tflite-accel"))
    assert "accelerator interface of LiteRT" in line


def test_our_own_class_needs_no_install(tmp_path):
    uninstall()
    path, options = str(save(tmp_path, split_model())), on_cpu(num_threads=2)
    model = tflite_accel.CompiledModel.from_file(path, options=options, enable_internal_profiling=1)
    verify(model, split_model())
    report = model.report()
    assert (report.threads, len(report.partitions), len(report.declined)) == (2, 2, 1)
    assert model.profile().steps and isinstance(model, litert.CompiledModel)
    assert not partitions(load(MODEL))


def test_our_own_class_raises_if_told_to(spoil):
    explicit = tflite_accel.CompiledModel.from_buffer
    with pytest.raises(ValueError, match="number-of-threads"):
        explicit(MODEL, number_of_thread=2)
    with pytest.raises(RuntimeError):
        explicit(split_model(), disable_tflite_runtime_fallback=True)
    spoil()
    with pytest.raises(RuntimeError):
        verify(explicit(MODEL, disable_tflite_runtime_fallback=True))


def never_mentions_us():
    """Fork, and then end, while another thread runs the model."""
    content = small_network()
    model = load(content, options=on_cpu(num_threads=2))
    verify(model, content)
    buffers = model.create_input_buffers(0), model.create_output_buffers(0)

    def work():
        while True:
            model.run_by_index(0, *buffers)

    threading.Thread(target=work, daemon=True).start()
    in_child(lambda: verify(model, content))


def test_a_program_under_exec_forks_and_exits():
    words = sys.executable, "-m", "tflite_accel", "exec", "-o", "logging-severity=info", "--"
    log = execute([*words, *command(never_mentions_us)]).stderr
    assert "exec gave the delegate to a model (CompiledModel)" in log


def on_a_board(path):
    before = sorted(Path(os.environ["TFLITE_ACCEL_CACHE_DIR"]).rglob("*.so"))
    model = tflite_accel.CompiledModel.from_file(path, disable_tflite_runtime_fallback=True)
    verify(model, Path(path).read_bytes())
    assert sorted(Path(os.environ["TFLITE_ACCEL_CACHE_DIR"]).rglob("*.so")) == before


def test_a_compiled_folder_serves_it_with_no_compiler(tmp_path):
    path = save(tmp_path, MODEL)
    variables = {"TFLITE_ACCEL_CACHE_DIR": tmp_path / "cache", "TFLITE_ACCEL_TEST_PLANS": ""}
    execute([sys.executable, "-m", "tflite_accel", "compile", path, "--threads", "1"], **variables)
    without_compiler(tmp_path, on_a_board, path)
