"""The native side of `invoke`, and the workers' loop. Only the compiler imports this module.

Each thread has a seat that holds its share of a stage, so that it keeps to the same rows from
layer to layer. A thread that runs out takes tasks from other seats. The caller works too, and
waits for tasks to finish rather than for threads to arrive: a worker that is descheduled, or
missing, costs only speed.
"""

from typing import Any

from numba.extending import register_jitable

from ..ops.core.linkage import FIRST_TENSOR_BASE
from ..ops.simd.portable import Isa
from ..ops.simd.system import (
    add_atomically,
    call_address,
    differ,
    field_at,
    futex_functions,
    load_atomically,
    nanoseconds,
    record_reader,
    replace_atomically,
    report_error,
    set_word,
    swap_atomically,
    yield_thread,
)
from ..ops.simd.tile import Arguments, LoopNest, tile
from ..tflite import abi
from .structs import BINDING, COUNTERS, POOL, PROGRAM, SEAT, SLOT, STAGE, TASK, TIMING

_SPINS_BETWEEN_CLOCKS = 64
_CALLER_SPIN_NS = 300_000
_YIELD_AFTER_NS = 20_000
_IDLE_SPIN_NS = 100_000  # enough to span the gap between two invokes in a loop
_BUSY_SPIN_NS = 2_000_000  # while an invoke is running a stage that is not shared
_SEATS_A_WORKER_VISITS = 4

_USER_DATA = abi.Node.user_data.offset
_TENSORS, _REPORT_ERROR = abi.Context.tensors.offset, abi.Context.ReportError.offset
_DATA, _BYTES = abi.Tensor.data.offset, abi.Tensor.bytes.offset
_TENSOR_SIZE = abi.TENSOR_SIZE
_WORD = 8

slot_at, program_at, binding_at, stage_at, task_at, timing_at, pool_at, counters_at, seat_at = map(
    record_reader, (SLOT, PROGRAM, BINDING, STAGE, TASK, TIMING, POOL, COUNTERS, SEAT)
)
inline = register_jitable(inline="always")


@inline
def _run_task(program: Any, number: int, thread: int) -> None:
    began = nanoseconds() if program.timings else 0
    task, scratch = task_at(program.tasks, number), program.scratch + thread * program.scratch_size
    call = task.start
    while call < task.stop:
        if call_address(field_at(call, 0), call + 2 * _WORD, program.bases, scratch):
            program.failed = 1
        call += (2 + field_at(call, _WORD)) * _WORD
    if program.timings:
        timing = timing_at(program.timings, number)
        timing.start, timing.stop, timing.thread = began, nanoseconds(), thread


@inline
def _claim(seat: Any) -> int:
    """A task's number, or -1. Its stage cannot end, nor its seat change, until it is done."""
    left = load_atomically(seat, "unclaimed")
    while left > 0 and not replace_atomically(seat, "unclaimed", left, left - 1):
        left = load_atomically(seat, "unclaimed")
    return seat.stop - left if left > 0 else -1


@inline
def _work(pool: Any, thread: int, seats: int) -> int:
    """Run tasks from this thread's seat and the next ones. Returns how many."""
    done = 0
    for step in range(seats):
        seat = seat_at(pool.seats, (thread + step) % pool.size)
        number = _claim(seat)
        while number >= 0:
            _run_task(program_at(seat.program, 0), number, thread)
            done += 1
            number = _claim(seat)
    return done


@inline
def _bind(program: Any, context: int) -> bool:
    """Fetch the tensors' addresses, which may move at any time. False if the plan is stale."""
    for number in range(program.binding_count):
        binding = binding_at(program.bindings, number)
        tensor = field_at(context, _TENSORS) + binding.index * _TENSOR_SIZE
        data = field_at(tensor, _DATA)
        if binding.nbytes and (data == 0 or field_at(tensor, _BYTES) != binding.nbytes):
            return False
        if binding.expected and differ(data, binding.expected, binding.nbytes):
            return False
        set_word(program.bases, FIRST_TENSOR_BASE + number, data)
    return True


def invoke(isa: Isa) -> LoopNest:
    sleep, wake = futex_functions(isa.tier)
    pause = tile(lambda: isa.pause())

    def nest(args: Arguments) -> int:
        slot_address = field_at(args.node, _USER_DATA)
        slot = slot_at(slot_address, 0)
        while slot.program == 0 or not _bind(program_at(slot.program, 0), args.context):
            if call_address(slot.replan, args.context, slot_address, 0):
                return abi.ERROR
        program = program_at(slot.program, 0)
        pool = pool_at(program.pool, 0)
        counters = counters_at(pool.counters, 0)
        program.failed, pool.running = 0, 1
        for index in range(program.stage_count):
            stage = stage_at(program.stages, index)
            if stage.task_count == 1:
                _run_task(program, stage.first_task, 0)
            else:
                swap_atomically(counters, "unfinished", stage.task_count)
                given = 0
                for number in range(pool.size):
                    share = (stage.task_count - given + pool.size - number - 1) // (
                        pool.size - number
                    )
                    given += share
                    seat = seat_at(pool.seats, number)
                    seat.program, seat.stop = slot.program, stage.first_task + given
                    swap_atomically(seat, "unclaimed", share)
                if load_atomically(pool, "asleep") and swap_atomically(pool, "asleep", 0):
                    wake(pool, "asleep")
                add_atomically(counters, "unfinished", -_work(pool, 0, pool.size))

                spins = deadline = 0
                while load_atomically(counters, "unfinished"):
                    pause()
                    spins += 1
                    if spins == _SPINS_BETWEEN_CLOCKS:
                        deadline = nanoseconds() + _CALLER_SPIN_NS
                    elif spins % _SPINS_BETWEEN_CLOCKS == 0 and nanoseconds() > deadline:
                        # Sleep, since beside a busy process a yield loses a whole time slice.
                        swap_atomically(counters, "caller_asleep", 1)
                        if load_atomically(counters, "unfinished"):
                            sleep(counters, "caller_asleep")
            if program.failed:
                if args.context:
                    report_error(field_at(args.context, _REPORT_ERROR), args.context, stage.failure)
                break
        pool.running = 0
        return abi.ERROR if program.failed else abi.OK

    return nest


def worker(isa: Isa) -> LoopNest:
    sleep, wake = futex_functions(isa.tier)
    pause = tile(lambda: isa.pause())

    def nest(args: Arguments) -> None:
        seat = seat_at(args.seat, 0)
        pool = pool_at(seat.pool, 0)
        counters = counters_at(pool.counters, 0)
        seats = pool.size if pool.size < _SEATS_A_WORKER_VISITS else _SEATS_A_WORKER_VISITS
        spins = idle_since = 0
        while not load_atomically(pool, "stopping"):
            if load_atomically(seat, "unclaimed"):
                done = _work(pool, seat.number, seats)
                last = done and add_atomically(counters, "unfinished", -done) == done
                if last and swap_atomically(counters, "caller_asleep", 0):
                    wake(counters, "caller_asleep")
                spins = 0
            pause()
            spins += 1
            if spins == _SPINS_BETWEEN_CLOCKS:
                idle_since = nanoseconds()
            elif spins % _SPINS_BETWEEN_CLOCKS == 0:
                idle = nanoseconds() - idle_since
                if idle > (_BUSY_SPIN_NS if pool.running else _IDLE_SPIN_NS):
                    swap_atomically(pool, "asleep", 1)
                    if not (
                        load_atomically(seat, "unclaimed") or load_atomically(pool, "stopping")
                    ):
                        sleep(pool, "asleep")
                    spins = 0
                elif idle > _YIELD_AFTER_NS:
                    yield_thread()

    return nest
