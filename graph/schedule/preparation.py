"""Two small passes that every schedule needs, with or without fusion."""

from __future__ import annotations

from ...ops.compute.weighted.step import pack_channels
from ..ir.schedule import Schedule


def drop_empty_steps(schedule: Schedule) -> None:
    schedule.steps = [step for step in schedule.steps if step.rows and step.columns]


def pack_weights(schedule: Schedule) -> None:
    """Pack the per-channel parameters of all convolutions and matmuls, now that fusion is done."""
    pack_channels(schedule.steps, schedule.target.tier)
