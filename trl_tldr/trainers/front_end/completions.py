"""The table of `log_completions`: printed, saved, and sent to the trackers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from accelerate.utils import gather_object
from trl.trainer import utils

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.rollouts.episode import ASKED, Episode
from trl_tldr.trainers.front_end.config import FrontEndConfig
from trl_tldr.trainers.ppo.batch import Batch
from trl_tldr.trainers.ppo.reporting import track_completions

COMPLETIONS_FOLDER = "completions"

_redacted = getattr(utils, "redact_secrets", lambda values: values)  # TRL 1.12 has none


class CompletionsTable:
    """Of one rollout. All processes make it, each from its own episodes."""

    def __init__(self, episodes: Sequence[Episode], learned: Batch) -> None:
        assert learned.advantages is not None
        self.prompts = _redacted(gather_object([_prompt_of(episode) for episode in episodes]))
        self.completions = _redacted(gather_object([_completion_of(episode) for episode in episodes]))
        self.rewards = dict(learned.log.scores)
        self.extra = {name: _redacted(_filled(own, len(self.prompts))) for name, own in learned.log.columns.items()}
        most, least = learned.advantages.amax(1), learned.advantages.amin(1)
        self.advantages = most.where(most > 0, least).tolist()  # a response's tokens share one, and the rest are 0

    def show(self, args: FrontEndConfig, step: int, callbacks: list[Any]) -> None:
        utils.print_prompt_completions_sample(
            self.prompts,
            self.completions,
            self.rewards,
            self.advantages,
            step,
            args.num_completions_to_print,
            self.extra,
        )
        texts = {"step": step, "prompt": self.prompts, "completion": self.completions}
        extra = {name: _of_one_type(values) for name, values in self.extra.items()}
        table = pd.DataFrame(texts | self.rewards | extra | {"advantage": self.advantages})
        folder = Path(str(args.output_dir), COMPLETIONS_FOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        table.to_parquet(folder / f"completions_{step:05d}.parquet")
        if args.log_unique_prompts:
            table = table[~table["prompt"].astype(str).duplicated()]
        track_completions(table, args, step, callbacks)


def _prompt_of(episode: Episode) -> Any:
    """With what an environment has added."""
    return episode.example["prompt"] if episode.messages is None else episode.example[ASKED].messages


def _completion_of(episode: Episode) -> Any:
    """Calls are shown as text, since their arguments would not fit in one column of Parquet."""
    if episode.messages is not None:
        return [{"role": message["role"], "content": str(Chat([message]))} for message in episode.messages]
    is_chat = isinstance(episode.example[ASKED], Chat)
    return [{"role": "assistant", "content": episode.completion}] if is_chat else episode.completion


def _filled(values: list[Any], count: int) -> list[Any]:
    """A reward may log fewer values than there are completions."""
    return (values + [None] * count)[:count]


def _of_one_type(values: list[Any]) -> list[Any]:
    """As a column of Parquet must be."""
    types = {type(value) for value in values if value is not None}
    if types <= {int, float} or types in ({str}, {bool}):
        return values
    return [None if value is None else str(value) for value in values]
