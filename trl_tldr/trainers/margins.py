"""The record of each pair's margin in each epoch of reward training, which cartography reads."""

import logging
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from trl_tldr.audits.cartography import MARGINS_FILE, pair_id, read_margins
from trl_tldr.data.pairs import write_rows
from trl_tldr.models.sequences import Tokens

logger = logging.getLogger(__name__)


class MarginRecord(TrainerCallback):
    def __init__(self) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self._in_step: list[tuple[str, int, int, float]] = []

    def start_from(self, checkpoint: str | None) -> None:
        is_saved = checkpoint is not None and Path(checkpoint, MARGINS_FILE).is_file()
        self.rows = {row["id"]: row for row in read_margins(str(checkpoint))} if is_saved else {}
        self._in_step = []
        if checkpoint is not None and not is_saved:
            logger.warning("%s holds no margins, so the record lacks those of the steps before it.", checkpoint)

    def add(self, rows: list[Tokens], margins: list[float], epoch: int) -> None:
        """Take a pass's whole rows, the chosen and then the rejected."""
        for chosen, rejected, margin in zip(rows[: len(margins)], rows[len(margins) :], margins, strict=True):
            self._in_step.append((pair_id(chosen, rejected), len(chosen) - len(rejected), epoch, margin))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seen, self._in_step = gather_object(self._in_step), []
        for pair, difference, epoch, margin in seen:
            row = self.rows.setdefault(pair, {"id": pair, "length_difference": difference, "margins": []})
            margins = row["margins"]
            margins += [[] for _ in range(epoch + 1 - len(margins))]
            margins[epoch].append(round(margin, 5))

    def write(self, folder: str | Path) -> None:
        write_rows(Path(folder, MARGINS_FILE), list(self.rows.values()))
