"""Label files: a label on each line, with or without its index before it."""

from __future__ import annotations

import re
from pathlib import Path

from .output import counted

_INDEXED = re.compile(r"""["']?(\d{1,9})["']?(?: ?[:,;)] ?|\.? )("?)(.+)\2""")


def read_labels(path: Path, classes: int) -> dict[int, str]:
    """The label of each class that has one. Refuses a file that is for another number of them."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8.")
    lines = [" ".join(line.split()).rstrip(",;") for line in text.rstrip().split("\n")]
    filled = [line for line in lines if line]
    indexed = _by_index(path, filled)
    if sorted(indexed) == list(range(1, classes + 1)):
        return {index - 1: label for index, label in indexed.items()}
    if indexed and max(indexed) == classes - 1:  # classes that the file skips have no label
        return indexed
    if 0 not in indexed:  # else the numbers are surely indices, and the wrong ones
        for labels in (filled, lines):  # a blank line may hold the place of a class
            if len(labels) == classes:
                return dict(enumerate(labels))
    count = max(indexed) + 1 if 0 in indexed else len(filled)
    hint = '; it may lack a first line for "background"' if count == classes - 1 else ""
    raise ValueError(
        f"{path} has {counted(count, 'label')}, but the model's output has {classes} classes{hint}."
    )


def _by_index(path: Path, lines: list[str]) -> dict[int, str]:
    """Empty unless every line starts with an index of its own."""
    matches = [_INDEXED.fullmatch(line) for line in lines]
    indexed = {int(match[1]): match[3] for match in matches if match}
    if None in matches and 2 * len(indexed) > len(lines) and min(indexed) <= 1:
        odd = lines[matches.index(None)]
        raise ValueError(f"Most lines of {path} have an index and a label, but not {odd[:60]!r}.")
    return indexed if len(indexed) == len(lines) else {}
