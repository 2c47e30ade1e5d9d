"""How a step's grid is shared among threads."""

from __future__ import annotations

from ..ops.step import Step, split

# Roughly what it costs to hand out a stage and wait for it, and to start one more task.
HANDOVER_CYCLES = 4000
_TASK_CYCLES = 300
# Long steps get spare tasks, so that a thread that falls behind can be helped.
_LONG_TASK_CYCLES = 400_000
_MOST_TASKS_PER_THREAD = 4


def rectangles(step: Step, threads: int) -> list[tuple[range, range]]:
    """The split whose busiest thread finishes first. Neighbours go to the same thread."""
    rows, columns = range(step.rows), range(step.columns)
    alone = step.cost(step.rows, step.columns)
    if threads == 1 or alone < 2 * HANDOVER_CYCLES:
        return [(rows, columns)]

    def grid(row_parts: int, column_parts: int) -> tuple[float, list[range], list[range]]:
        down, across = split(rows, row_parts, step.row_multiple), split(columns, column_parts)
        longest = step.cost(max(map(len, down)), max(map(len, across)))
        return (
            longest + HANDOVER_CYCLES + _TASK_CYCLES * (len(down) * len(across)) ** 0.5,
            down,
            across,
        )

    counts = {threads // parts for parts in range(1, threads + 1)}
    options = [grid(threads // parts, parts) for parts in sorted(counts) if parts <= step.columns]
    options += [grid(parts, threads // parts) for parts in sorted(counts)]
    cycles, down, across = min(options, key=lambda option: option[0])
    if cycles >= alone:
        return [(rows, columns)]

    spare = int(min(cycles / _LONG_TASK_CYCLES, _MOST_TASKS_PER_THREAD))
    tasks = []
    for tall in down:
        for wide in across:
            by_rows = [(part, wide) for part in split(tall, spare, step.row_multiple)]
            by_columns = [(tall, part) for part in split(wide, spare)]
            tasks += min(
                by_rows,
                by_columns,
                key=lambda parts: (
                    sum(step.cost(*map(len, part)) for part in parts) * (1 + 0.1 / len(parts))
                ),
            )
    return tasks
