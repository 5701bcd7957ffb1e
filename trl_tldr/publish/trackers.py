"""Sending tables and metrics to MLflow, TensorBoard, Trackio and W&B, where `Trainer` does not."""

import html
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd

RUN_KEEPERS = ("wandb", "trackio")  # which have the same `init`, `log`, `Table` and `finish`
ROWS_AS_TEXT = 16  # TensorBoard has no tables
LONGEST_MLFLOW_NAME = 240  # of the 250 characters that it takes


class MLflowNames:
    """The names of one MLflow run's metrics, which are paths in its file store.

    So `loss` cannot stand beside `loss/policy_avg`, and becomes `loss_`. Characters that MLflow refuses become `_`.
    """

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def fit(self, metrics: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(metrics.keys() - self._given.keys(), key=lambda name: (-name.count("/"), name)):
            self._given[name] = self._free_name(name)
        return {self._given[name]: value for name, value in metrics.items()}

    def _free_name(self, name: str) -> str:
        taken = set(self._given.values())
        parts = re.sub(r"[^\w./ -]", "_", name[:LONGEST_MLFLOW_NAME], flags=re.ASCII).split("/")
        *folders, last = (re.sub(r"^\.+|^$", "_", part) for part in parts)
        path = ""
        for folder in folders:
            path += folder
            while path in taken:
                path += "_"
            path += "/"
        path += last
        while path in taken or any(other.startswith(f"{path}/") for other in taken):
            path += "_"
        return path


def log_table(report_to: Sequence[str], name: str, table: pd.DataFrame, step: int, writer: Any) -> None:
    """Into the runs that are open. `writer` is TensorBoard's, if there is one."""
    if "wandb" in report_to and (wandb := import_module("wandb")).run is not None:
        wandb.log({name: wandb.Table(dataframe=table)})
    if "trackio" in report_to:
        (trackio := import_module("trackio")).log({name: trackio.Table(dataframe=table)})
    if "mlflow" in report_to and (mlflow := import_module("mlflow")).active_run() is not None:
        mlflow.log_table(table, f"{name}/step-{step}.json")
    if "comet_ml" in report_to:
        import_module("trl.trainer.utils").log_table_to_comet_experiment(name=f"{name}.csv", table=table)
    if writer is not None:
        rows = table.head(ROWS_AS_TEXT).to_dict("records")
        blocks = ("\n".join(f"{column}: {cell}" for column, cell in row.items()) for row in rows)
        writer.add_text(name, "".join(f"<pre>{html.escape(block)}</pre>" for block in blocks), step)
        writer.flush()


def log_evaluation(
    report_to: Sequence[str], settings: Any, folder: Path, metrics: dict[str, float], tables: dict[str, pd.DataFrame]
) -> None:
    """As a run of its own, with the `run_name` and in the project of a trainer's `settings`."""
    with _writer(folder if "tensorboard" in report_to else None) as writer, finishing(report_to):
        if "wandb" in report_to:
            import_module("wandb").init(project=os.getenv("WANDB_PROJECT", "huggingface"), name=settings.run_name)
        if "trackio" in report_to:
            space = {"space_id": settings.trackio_space_id, "private": settings.hub_private_repo}
            import_module("trackio").init(project=settings.project, name=settings.run_name, **space)
        for tracker in RUN_KEEPERS:
            if tracker in report_to:
                import_module(tracker).log(metrics)
        if writer:
            for name, value in metrics.items():
                writer.add_scalar(name, value, 0)
        for name, table in tables.items():
            log_table([tracker for tracker in report_to if tracker in RUN_KEEPERS], name, table, 0, writer)
        if "trackio" in report_to:
            import_module("trackio").finish()
        if "mlflow" in report_to:
            _log_to_mlflow(settings.run_name, metrics, tables)


def _log_to_mlflow(run_name: str, metrics: dict[str, float], tables: dict[str, pd.DataFrame]) -> None:
    mlflow, tags = import_module("mlflow"), json.loads(os.getenv("MLFLOW_TAGS") or "{}")  # as `Trainer` reads them
    with mlflow.start_run(run_name=run_name, nested=mlflow.active_run() is not None, tags=tags):
        mlflow.log_metrics(MLflowNames().fit(metrics))
        for name, table in tables.items():
            mlflow.log_table(table, f"{name}.json")


@contextmanager
def finishing(report_to: Sequence[str]) -> Iterator[None]:
    """`Trainer` leaves a W&B run open, and the next stage would log into it. After a failure, also an MLflow run."""
    mlflow = import_module("mlflow") if "mlflow" in report_to else None
    users_run = mlflow and mlflow.active_run()
    try:
        yield
    finally:
        if mlflow and mlflow.active_run() is not users_run:
            mlflow.end_run("FAILED")
        if "wandb" in report_to and (wandb := sys.modules.get("wandb")) is not None:
            wandb.finish(exit_code=int(sys.exc_info()[0] is not None))


@contextmanager
def _writer(folder: Path | None) -> Iterator[Any]:
    if folder is None:
        yield None
        return
    with import_module("torch.utils.tensorboard").SummaryWriter(str(folder / "runs")) as writer:
        yield writer
