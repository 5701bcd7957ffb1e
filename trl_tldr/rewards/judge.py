"""A language model's opinion as a reward. Loads no torch."""

import copy
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from trl_tldr.data.chat.conversation import Chat, messages_in
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.llm.ledger import Ledger
from trl_tldr.records import MOST_LOGGED_CRITERIA, Row
from trl_tldr.rewards.grader import Assessment, Case, Grader, GraderSettings

logger = logging.getLogger(__name__)

VERDICTS = "/verdicts"  # after the reward's name, the column that it logs
PAUSE_SECONDS = 2.0  # before calls that have failed are made again
FEW_FAILURES = 0.1  # of the responses


class Verdicts(list[Row]):
    """One response's. A table of samples shows them in brief."""

    def __str__(self) -> str:
        values = ("unread" if one["value"] is None else f"{one['value']:.2g}" for one in self)
        brief = ", ".join(f"{one['name']}: {value}" for one, value in zip(self, values, strict=True))
        return f"{brief}\n{self[0]['reply']}" if len(self) == 1 else brief


@dataclass
class _Memory:
    read: int = 0  # verdicts
    unread: int = 0
    warned_at: int = 0  # so many unread
    logged: set[str] = field(default_factory=set)  # the criteria of a column that have a metric


class JudgeReward:
    """A reward function: the share of a rubric's weight that a response earns, or without one a grade from 1 to 10.

    ```python
    rubric = ["It agrees with {answer}.", {"text": "It insults someone.", "weight": -2, "name": "rude"}]
    reward = JudgeReward("openai:MODEL", rubric, calls="calls.jsonl")
    GRPOTrainer(model, reward_funcs=reward, train_dataset=prompts).train()
    ```

    Args:
        model: `openai:MODEL` or `hf:MODEL`.
        rubric: A list of criteria, a file of them, or the name of the column that has each row's own.
        name: In the logs.
        calls: A file that keeps each question and its answer, so that none is asked twice.
        settings: As in a recipe's `args`, such as `template` and `base_url`. See docs/rubrics.md.
    """

    def __init__(
        self, model: str, rubric: Any = None, *, name: str = "judge", calls: str | Path | None = None, **settings: Any
    ) -> None:
        known = [spec.name for spec in fields(GraderSettings)]
        if unknown := [key for key in settings if key not in known]:
            raise UserError(f"A judge has no setting `{unknown[0]}`. It has {', '.join(known)}.")
        self.grader, self.__name__ = Grader(model, rubric, GraderSettings(**settings)), name
        self.ledger, self.less_is_better = Ledger(calls and Path(calls).expanduser()), False
        self._entry = {"from": model, "name": name, "rubric": rubric, "args": settings}
        self._memory = _Memory()

    def used_as(self, name: str, less_is_better: bool) -> "JudgeReward":
        """A copy that shares its model and its saved calls."""
        used = copy.copy(self)
        used.__name__, used.less_is_better = name, less_is_better
        return used

    def as_entry(self) -> dict[str, Any]:
        """Of a recipe's `rewards`."""
        if self.ledger.path is not None:
            raise UserError("A run saves a judge's calls in its own folder. Leave `calls` out of the `JudgeReward`.")
        return _as_in_recipe({key: value for key, value in self._entry.items() if value})

    def check(self, rows: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        """Takes each row's prompt and columns. The first rows that it sees decide which criteria are logged."""
        names = Counter(one.name for rubric in self.grader.check(rows) for one in rubric)
        if not self._memory.logged:
            self._memory.logged = {name for name, _ in names.most_common(MOST_LOGGED_CRITERIA)}

    def __call__(
        self,
        /,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        """None for a row without criteria, and for all as long as no verdict has ever been read."""
        lists = {name: own for name, own in columns.items() if isinstance(own, list) and len(own) == len(prompts)}
        cases = [
            Case(_prompt_text(prompt), completion, {name: own[at] for name, own in lists.items()})
            for at, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        assessments = self._assessed(cases)
        verdicts = [Verdicts(one.verdicts()) for one in assessments]
        every = [verdict for own in verdicts for verdict in own]
        self._count(every)
        if log_metric is not None:
            self._log(every, log_metric)
        if log_extra is not None:
            log_extra(self.__name__ + VERDICTS, verdicts)
        return [one.score(self.less_is_better) if self._memory.read else None for one in assessments]

    def _assessed(self, cases: list[Case]) -> list[Assessment]:
        """Waits for a server that is down. The few calls that keep failing while it is up are taken as unread."""
        model, patience = self.grader.model, self.grader.settings.patience
        deadline, was_up = None, False
        while True:
            answered, assessments = self.ledger.asked, self.grader.assess(self.ledger, cases)
            if not (failures := [one.failure for one in assessments if one.failure]):
                return assessments
            is_up = model.is_up()
            if was_up and is_up and len(failures) <= min(max(FEW_FAILURES * len(cases), 1), len(cases) - 1):
                return assessments
            if deadline is None and patience:
                logger.warning(
                    "%s gave no answer: %s Trying again for %.0f seconds.", model.name, failures[0], patience
                )
            if deadline is None or self.ledger.asked > answered:
                deadline = time.monotonic() + patience
            if time.monotonic() >= deadline:
                raise RunStopped(
                    f"The judge {model.name} gave no answer within its `patience` of {patience:g} seconds: "
                    f"{failures[0]} Its other answers and earlier checkpoints are saved, and the same command goes on."
                )
            was_up = is_up
            time.sleep(PAUSE_SECONDS)

    def _count(self, verdicts: list[Row]) -> None:
        """It warns of the first verdict that cannot be read, and again whenever their number has doubled."""
        memory, unread = self._memory, [one["reply"] for one in verdicts if one["value"] is None]
        memory.read, memory.unread = memory.read + len(verdicts) - len(unread), memory.unread + len(unread)
        if unread and memory.unread >= 2 * memory.warned_at:
            memory.warned_at = memory.unread
            logger.warning(
                "%d of the %d verdicts of the reward `%s` so far cannot be read. Each counts against its response. "
                "The end of one reply: %r",
                *(memory.unread, memory.read + memory.unread, self.__name__, unread[0][-200:]),
            )

    def _log(self, verdicts: list[Row], log_metric: Callable[[str, float], None]) -> None:
        for one in verdicts:
            log_metric(f"rewards/{self.__name__}/unread_rate", float(one["value"] is None))
            if one["value"] is not None and self._has_metric(one["name"]):
                log_metric(f"rewards/{self.__name__}/criteria/{one['name']}", one["value"])

    def _has_metric(self, criterion: str) -> bool:
        """Where every row has criteria of its own, a metric for each would flood the logs."""
        if not isinstance(self.grader.rubric, str):
            return self.grader.rubric is not None
        if len(self._memory.logged) < MOST_LOGGED_CRITERIA:
            self._memory.logged.add(criterion)
        return criterion in self._memory.logged


def _prompt_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else Chat(messages_in(prompt) or [])


def _as_in_recipe(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_in_recipe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_in_recipe, value))
    return str(value) if isinstance(value, Path) else value
