"""Time a program that makes a new interpreter from `model_content` for each request."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from common import model_or_generated

import tflite_accel
from tflite_accel.cli.common import flags

_ROUNDS, _SECONDS, _LEAST_REQUESTS = 5, 0.06, 3


def request(content: bytes, threads: int, delegates: list[tflite_accel.Delegate]) -> None:
    interpreter = Interpreter(
        model_content=content, num_threads=threads, experimental_delegates=delegates
    )
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.zeros(detail["shape"], detail["dtype"]))
    interpreter.invoke()


def median_seconds(call: Callable[[], None]) -> float:
    times, end = [], time.perf_counter() + _SECONDS
    while len(times) < _LEAST_REQUESTS or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def one_round(content: bytes, threads: int) -> tuple[float, float, float]:
    """Return a request's seconds on the stock runtime, with `Delegate()`, and with `install()`."""
    stock = median_seconds(lambda: request(content, threads, []))
    named = median_seconds(lambda: request(content, threads, [tflite_accel.Delegate()]))
    tflite_accel.install()
    installed = median_seconds(lambda: request(content, threads, []))
    tflite_accel.uninstall()
    return stock, named, installed


@click.command(help=__doc__)
@click.argument("models", type=flags.EXISTING_FILE, nargs=-1)
@flags.threads
def main(models: tuple[Path, ...], threads: int) -> None:
    for model in models or [model_or_generated(None)]:
        content = model.read_bytes()
        try:
            request(content, threads, [])
        except RuntimeError as error:
            print(f"{model.stem}: the stock runtime cannot run its stored shapes: {error}")
            continue
        stock, named, installed = np.min(
            [one_round(content, threads) for _ in range(_ROUNDS)], axis=0
        )
        print(
            f"{model.stem}: stock {1e3 * stock:.2f} ms, speed-up {stock / named:.2f} with "
            f"Delegate(), {stock / installed:.2f} with install()"
        )


if __name__ == "__main__":
    main()
