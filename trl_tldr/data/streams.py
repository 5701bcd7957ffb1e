"""Streamed datasets, whose columns and rows are known only as they are read."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from trl_tldr.data.report import format_counts

logger = logging.getLogger(__name__)


def column_names(dataset: Any) -> list[str]:
    return dataset.column_names or list(next(iter(dataset), ()))


def counted(stream: Any, title: str, find_fault: Callable[[Any], str | None], drops: bool = False) -> Any:
    """The stream, which says how many rows have had a fault at the first, the tenth, the hundredth and so on.

    Args:
        title: What happens to those rows, as in "these are dropped".
        drops: Leave them out.
    """
    faults, rows_read = Counter[str](), 0

    def passes(row: Any, number: int) -> bool:
        nonlocal rows_read
        fault = find_fault(row)
        if fault is not None and number >= rows_read:  # a stream is read from its start several times
            faults[fault] += 1
            if str(faults.total()).rstrip("0") == "1":
                logger.warning("Of the first %d streamed rows, %s: %s.", number + 1, title, format_counts(faults))
        rows_read = max(rows_read, number + 1)
        return fault is None or not drops

    return stream.filter(passes, with_indices=True)
