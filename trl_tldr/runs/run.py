"""A run's results, read from Python. Loads no torch."""

import html
import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.records import Row
from trl_tldr.runs.folder import REPORT_FILE, SUMMARY_FILE, RunFolder, parsed
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER, SavedRollouts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Each call reads the folder as it is now, so a run can be watched while it trains.

    ```python
    run = Run.open("runs/quickstart")
    policy = load_policy(run.model_path("ppo"))
    worst = min(run.episodes("ppo"), key=lambda episode: episode["score"])
    ```
    """

    path: Path

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Run":
        if not ((folder := Path(path).expanduser()) / RECIPE_FILE).is_file():
            raise UserError(f"{folder} is not a run's folder: there is no {RECIPE_FILE} in it.")
        RunFolder(folder).finished()  # refuses a damaged record, or a newer release's
        return cls(folder.absolute())

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json. Its `stages` has the metrics of each stage that has finished."""
        file = self.path / SUMMARY_FILE
        return parsed(file, json.loads) if file.is_file() else self._folder.summary()

    def model_path(self, stage: str) -> str:
        """The folder of a finished stage's model, or else the folder or Hub id that the stage took it `from`."""
        self._require_known(stage)
        metrics = self._folder.metrics(stage)
        if metrics is None:
            raise UserError(f"The {stage} stage in {self.path} has not finished, so it has no model yet.")
        if "from" in metrics:
            return metrics["from"]
        if self._folder.kinds()[stage].makes not in ("policy", "reward model", "judge"):
            raise UserError(f"The {stage} stage makes no model.")
        return str(self.path / stage)

    def episodes(self, stage: str) -> list[Row]:
        """What an online stage's policy wrote in training, in order.

        Each has its `step`, `group`, `prompt`, `completion`, `rewards` by name, `score`, `ended`, `stop_reason`, `kl`
        and `tokens`.
        """
        self._require_known(stage)
        if not self._folder.kinds()[stage].is_online:
            raise UserError(f"The {stage} stage does not train on its own responses, so it has no episodes.")
        saved = SavedRollouts(self.path / stage / ROLLOUTS_FOLDER)
        episodes = list(saved.read())
        if not episodes:
            logger.warning("The %s stage in %s has saved no episodes.", stage, self.path)
        elif saved.keep_every > 1:
            logger.warning("These are the episodes of one prompt in %d, to fit `max_rollouts_mb`.", saved.keep_every)
        return episodes

    def _repr_html_(self) -> str:
        """For a notebook: the saved report, in a frame that keeps its styles and its script to itself."""
        report, note = self.path / REPORT_FILE, f"The run in {self.path}"
        if unfinished := self._folder.unfinished():
            note += f" has not finished {', '.join(unfinished)}. `trl_tldr report` brings its report up to date."
        elif not report.is_file():
            note += " has no report. `trl_tldr report` writes it."
        shown = f"<p>{html.escape(note)}</p>"
        if report.is_file():
            page = html.escape(report.read_text(encoding="utf-8"))
            shown += (
                f'<iframe title="Report" sandbox="allow-scripts" width="100%" height="720" srcdoc="{page}"></iframe>'
            )
        return shown

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.path)

    def _require_known(self, stage: str) -> None:
        if stage not in (kinds := self._folder.kinds()):
            raise UserError(f"{self.path} has no stage {stage!r}. Its stages are {', '.join(kinds)}.")
