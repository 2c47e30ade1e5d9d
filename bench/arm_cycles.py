"""Modelled Arm cycles beside LiteRT's XNNPACK and builtin kernels, or for each of our steps."""

import argparse
import contextlib
import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import cycle_model
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from common import model_or_generated

import cross_compiler  # isort: skip
from tflite_accel import Delegate
from tflite_accel.cli.media.inputs import Reader, noise
from tflite_accel.cli.media.metadata import Metadata
from tflite_accel.delegate import boards
from tflite_accel.runtime.linker import Program

BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
PEERS = {"XNNPACK": OpResolverType.AUTO, "builtin": BUILTIN}
_BOARDS = {
    "cortex-a53": "pi3",
    "cortex-a72": "pi4",
    "cortex-a76": "pi5",
    "neoverse-n1": "graviton2",
    "neoverse-v1": "graviton3",
}
_MIN_WINDOWS, _MIN_INSTRUCTIONS = 8, 100
# A short step is repeated until it takes this many times the instructions of an empty invoke.
_STEP_TO_CALL_RATIO = 30


class Subject(NamedTuple):
    model: Path
    files: list[Path]  # These hold the inputs. With none, the inputs are noise.

    def warmed(self, resolver: OpResolverType, delegate: Delegate | None = None) -> Interpreter:
        interpreter = Interpreter(
            str(self.model),
            num_threads=1,
            experimental_delegates=[delegate] if delegate else None,
            experimental_op_resolver_type=resolver,
        )
        interpreter.allocate_tensors()
        details = interpreter.get_input_details()
        values = Reader(Metadata()).cases(self.files, details)[0] if self.files else noise(details)
        for detail, value in zip(details, values):
            interpreter.set_tensor(detail["index"], value)
        interpreter.invoke()
        return interpreter


def ncnn_inference(stem: str, image: np.ndarray, half: bool) -> Callable[[], object]:
    import ncnn

    net, channels_first = ncnn.Net(), np.ascontiguousarray(image[0].transpose(2, 0, 1))
    net.opt.num_threads, net.opt.use_vulkan_compute, net.opt.use_bf16_storage = 1, False, False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
    net.load_param(f"{stem}.param")
    net.load_model(f"{stem}.bin")

    def infer() -> object:
        with net.create_extractor() as extractor:
            extractor.input(net.input_names()[0], ncnn.Mat(channels_first))
            return extractor.extract(net.output_names()[0])

    infer()
    return infer


def compare(subject: Subject, options: dict[str, str], ncnn_stem: str | None) -> None:
    ours = subject.warmed(BUILTIN, Delegate(options))
    runs = {name: subject.warmed(resolver).invoke for name, resolver in PEERS.items()}
    if ncnn_stem:
        image = ours.get_tensor(ours.get_input_details()[0]["index"])
        runs["ncnn"] = ncnn_inference(ncnn_stem, image, "reduce-fp32-to-fp16" in options)
    samples = [cycle_model.sample(run) for run in (*runs.values(), ours.invoke)]
    cycles = [sample.modelled for sample in cycle_model.model(samples)]
    for name, spent, sample in zip([*runs, "ours"], cycles, samples):
        print(f"{name:10}{spent / 1e6:10.3f} M cycles{sample.traffic / 1e6:8.1f} MB of traffic")
    print(f"The best peer's cycles over ours: {min(cycles[:-1]) / cycles[-1]:.2f}")


@contextlib.contextmanager
def running_only(
    programs: list[Program], chosen: Program, stages: range, times: int
) -> Iterator[None]:
    """Make an invoke run just these stages, `times` times over, on whatever the arena holds."""
    records = [program.record.copy() for program in programs]
    for program in programs:
        program.record["stage_count"] = program.record["timings"] = 0
    table = np.tile(chosen._tables["stages"][stages.start : stages.stop], times)
    table["branch_stage"] += np.arange(times).repeat(len(stages)) * len(stages) - stages.start
    chosen.record["stages"], chosen.record["stage_count"] = table.ctypes.data, len(table)
    yield
    for program, record in zip(programs, records):
        program.record[:] = record


def list_layers(subject: Subject, options: dict[str, str]) -> None:
    # Profiling stops the linker from joining stages.
    delegate = Delegate(options, enable_internal_profiling=True)
    invoke = subject.warmed(BUILTIN, delegate).invoke
    planned = zip(delegate.report().partitions, delegate._state.partitions())
    reports, programs = zip(*((report, each.program) for report, each in planned if each.program))
    model_count = cycle_model.instructions(invoke)
    steps, samples = [], []
    for report, program in zip(reports, programs):
        for step, summary in zip(report.steps, program.plan.summaries):
            counts, arena = [], program.workspace._areas["arena"]
            before = arena.copy()
            for times in (0, 1):
                with running_only(programs, program, summary.stages, times):
                    counts.append(cycle_model.instructions(invoke))
            idle_count, step_count = counts[0], max(counts[1] - counts[0], _MIN_INSTRUCTIONS)
            times = math.ceil(_STEP_TO_CALL_RATIO * idle_count / step_count)
            windows = max(round(step_count / model_count * cycle_model.WINDOWS), _MIN_WINDOWS)
            with running_only(programs, program, summary.stages, times):
                each = cycle_model.sample(invoke, windows)
            # Restore the data, since a step may work in place, and the next step's time may depend
            # on its input.
            arena[:] = before
            with running_only(programs, program, summary.stages, 1):
                invoke()
            steps.append(step)
            samples.append(each._replace(instructions=(each.instructions - idle_count) // times))

    print("Thousands of cycles: as modelled, if nothing waited, and for the multiplies alone.")
    print(f"{'Node':>5}{'Cycles':>9}{'Pipes':>9}{'Multiply':>9}{'MAC/cycle':>10}  Step")
    costs, cycles_by_kind = cycle_model.model(samples), Counter[str]()
    for step, cost in zip(steps, costs):
        first_input_and_output = *step.input_shapes[:1], step.output_shape
        shapes = " > ".join("x".join(map(str, shape)) for shape in first_input_and_output)
        figures = "".join(f"{figure / 1e3:9.1f}" for figure in cost)
        node, rate = step.nodes[0].index, step.macs / max(cost.modelled, 1)
        print(f"{node:5}{figures}{rate:10.1f}  {step.kind} {shapes}")
        cycles_by_kind[step.kind] += cost.modelled
    print(f"{'All':>5}" + "".join(f"{figure / 1e3:9.1f}" for figure in np.sum(costs, 0)))
    for kind, cycles in cycles_by_kind.most_common():
        print(f"{cycles / 1e3:14.1f}  {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, default=[None])
    parser.add_argument("--layers", action="store_true", help="our steps, in place of the peers")
    parser.add_argument("--input", action="append", default=[], type=Path, metavar="FILE")
    parser.add_argument("--ncnn", metavar="STEM", help="of the same model's .param and .bin")
    parser.add_argument("-o", action="append", default=[], metavar="KEY=VALUE", dest="options")
    args = parser.parse_args()
    options = dict(option.split("=", 1) for option in args.options)
    cross_compiler.install()
    if name := _BOARDS.get(cycle_model.CPU):  # Under QEMU, Linux describes the host's caches.
        boards.hardware = lambda _: (boards.BOARDS[name].core, boards.BOARDS[name].memory)
    gc.disable()  # A collection's instructions would be counted.
    for model in map(model_or_generated, args.models):
        print(f"\n{model.stem}, modelled for {cycle_model.CPU}")
        if args.layers:
            list_layers(Subject(model, args.input), options)
        else:
            compare(Subject(model, args.input), options, args.ncnn)


if __name__ == "__main__":
    main()
