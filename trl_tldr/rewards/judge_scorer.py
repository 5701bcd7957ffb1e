"""A `JudgeReward` among a task's rewards, which tells it its name and its direction, and shows it whole rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.records import Row
from trl_tldr.rewards.inputs import RewardInputs, RewardLog
from trl_tldr.rewards.judge import VERDICTS, JudgeReward, Verdicts
from trl_tldr.rewards.scorers import FunctionReward
from trl_tldr.rollouts.episode import Example, columns_of

_TOKEN_COLUMNS = ("prompt_ids", "completion_ids", "input_ids", "chosen_ids", "rejected_ids")


@dataclass
class JudgeScorer(FunctionReward):
    function: JudgeReward

    def __post_init__(self) -> None:
        self.function = self.function.used_as(self.name, less_is_better=self.weight < 0)

    def check_examples(self, examples: Iterable[Example]) -> None:
        if self.function.grader.columns:
            self.function.check(list(map(row_of, examples)))

    def arguments(self, inputs: RewardInputs) -> dict[str, Any]:
        """Unlike other functions, it sees a chat's tools, and the data's own `completion`."""
        references = [columns_of(episode.example).get("completion") for episode in inputs.episodes]
        return super().arguments(inputs) | {"prompts": inputs.prompts, "completion": references}


def row_of(example: Example) -> tuple[str, Mapping[str, Any]]:
    """Its prompt and its columns, less the token ids that would fill the memory."""
    columns = columns_of(example).items()
    return prompt_of(example) or "", {name: cell for name, cell in columns if name not in _TOKEN_COLUMNS}


def verdicts_in(log: RewardLog, episodes: int) -> list[Row]:
    """What each episode's row gains: `verdicts`, by the name of the reward, if any judge has logged some."""
    logged = {
        column.removesuffix(VERDICTS): values
        for column, values in log.columns.items()
        if len(values) == episodes and all(isinstance(own, Verdicts) for own in values)
    }
    by_episode = ({name: list(values[at]) for name, values in logged.items()} for at in range(episodes))
    return [{"verdicts": own} if own else {} for own in by_episode]
