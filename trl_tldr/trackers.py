"""Sending tables and figures to TensorBoard, Trackio and W&B, where `Trainer` does not."""

import html
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

RUN_KEEPERS = ("wandb", "trackio")  # which have the same `init`, `log`, `Table` and `finish`
ROWS_AS_TEXT = 16  # TensorBoard has no tables


def log_table(report_to: Sequence[str], name: str, table: pd.DataFrame, step: int, writer: Any) -> None:
    """Into the runs that are open. `writer` is TensorBoard's, if there is one."""
    if "wandb" in report_to and (wandb := import_module("wandb")).run is not None:
        wandb.log({name: wandb.Table(dataframe=table)})
    if "trackio" in report_to:
        (trackio := import_module("trackio")).log({name: trackio.Table(dataframe=table)})
    if "comet_ml" in report_to:
        import_module("trl.trainer.utils").log_table_to_comet_experiment(name=f"{name}.csv", table=table)
    if writer is not None:
        rows = table.head(ROWS_AS_TEXT).to_dict("records")
        blocks = ("\n".join(f"{column}: {cell}" for column, cell in row.items()) for row in rows)
        writer.add_text(name, "".join(f"<pre>{html.escape(block)}</pre>" for block in blocks), step)
        writer.flush()


def log_evaluation(
    report_to: Sequence[str], settings: Any, folder: Path, figures: dict[str, float], tables: dict[str, pd.DataFrame]
) -> None:
    """As a run of its own, with the `run_name` and in the project of a trainer's `settings`."""
    with _writer(folder if "tensorboard" in report_to else None) as writer, finishing(report_to):
        if "wandb" in report_to:
            import_module("wandb").init(project=os.getenv("WANDB_PROJECT", "huggingface"), name=settings.run_name)
        if "trackio" in report_to:
            space = {"space_id": settings.trackio_space_id, "private": settings.hub_private_repo}
            import_module("trackio").init(project=settings.project, name=settings.run_name, **space)
        for tracker in (tracker for tracker in RUN_KEEPERS if tracker in report_to):
            import_module(tracker).log(figures)
        for name, value in figures.items() if writer else ():
            writer.add_scalar(name, value, 0)
        for name, table in tables.items():
            log_table([tracker for tracker in report_to if tracker in RUN_KEEPERS], name, table, 0, writer)
        if "trackio" in report_to:
            import_module("trackio").finish()


@contextmanager
def finishing(report_to: Sequence[str]) -> Iterator[None]:
    """`Trainer` leaves a W&B run open, and the next stage would log into it."""
    try:
        yield
    finally:
        if "wandb" in report_to and (wandb := sys.modules.get("wandb")) is not None:
            wandb.finish(exit_code=int(sys.exc_info()[0] is not None))


@contextmanager
def _writer(folder: Path | None) -> Iterator[Any]:
    if folder is None:
        yield None
        return
    with import_module("torch.utils.tensorboard").SummaryWriter(str(folder / "runs")) as writer:
        yield writer
