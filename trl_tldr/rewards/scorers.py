"""What scores a response: reward models and Python functions, each with a name and a weight."""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.checks import require_known_tokens
from trl_tldr.rewards.episodes import Episodes, RewardLog
from trl_tldr.rewards.text import Messages, TextReader

logger = logging.getLogger(__name__)

ALWAYS_OFFERED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class ModelReward:
    name: str
    weight: float
    model: nn.Module
    reader: TextReader | None = None  # without one, the model reads the policy's token ids
    _has_cut: bool = False

    def inputs(self, episodes: Episodes) -> Sequences:
        if self.reader is None:
            return episodes.sequences
        return self.encode(episodes.whole_texts(self.reader.reads_chats), episodes.log)

    def encode(self, texts: list[str | Messages], log: RewardLog) -> Sequences:
        assert self.reader is not None
        sequences, cut = self.reader.encode(texts)
        log.metrics[f"rewards/{self.name}/cut_rate"] += cut
        if any(cut) and not self._has_cut:
            self._has_cut = True
            logger.warning(
                "The reward `%s` reads %d tokens at most, so %d of %d texts lost their start. See its `cut_rate`.",
                *(self.name, self.reader.limit, sum(cut), len(cut)),
            )
        return sequences


@dataclass
class FunctionReward:
    """A function such as TRL's `GRPOTrainer` takes. It may leave out arguments that it does not use."""

    name: str
    weight: float
    function: Callable[..., Any]

    def __call__(self, episodes: Episodes) -> list[float | None]:
        result = self.function(**self._arguments(episodes))
        if inspect.iscoroutine(result):
            result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
        try:
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError) as error:
            raise UserError(f"The reward `{self.name}` must return a list of numbers, not {result!r:.80}.") from error
        if len(values) != len(episodes.rows):
            raise UserError(f"The reward `{self.name}` gave {len(values)} scores for {len(episodes.rows)} responses.")
        return values

    def _arguments(self, episodes: Episodes) -> dict[str, Any]:
        log, columns = episodes.log, {name for row in episodes.rows for name in row} - {"prompt", "completion"}
        offered = {name: [row.get(name) for row in episodes.rows] for name in sorted(columns)} | {
            "prompts": episodes.prompts,
            "completions": episodes.completions,
            "completion_ids": [list(tokens) for tokens in episodes.sequences.completions],
            "trainer_state": episodes.trainer_state,
            "log_metric": lambda name, value: log.metrics[name].append(float(value)),
            "log_extra": lambda name, values: log.columns[name].extend(values),
        }
        return {name: offered[name] for name in self.names_taken(list(offered))}

    def names_taken(self, offered: list[str]) -> list[str]:
        signature = inspect.signature(self.function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        taken = [name for name in offered if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(taken))
        except TypeError as error:
            raise UserError(f"The reward `{self.name}` is {error}. It can take {', '.join(offered)}.") from error
        return taken


Reward = ModelReward | FunctionReward


def score_episodes(
    rewards: list[Reward], episodes: Episodes, model_scores: Callable[[nn.Module, Sequences], list[float]]
) -> Tensor:
    """(episodes,) the rewards' weighted sum. One that does not apply to an episode adds nothing.

    Args:
        episodes: Their `log` receives each reward's own scores.
        model_scores: Runs a reward model, in the caller's precision and passes.
    """
    for reward in rewards:
        if isinstance(reward, FunctionReward):
            _record(reward.name, reward(episodes), episodes)
        else:
            require_known_tokens(reward.model, f"The reward `{reward.name}`", inputs := reward.inputs(episodes))
            _record(reward.name, model_scores(reward.model, inputs), episodes)
    scores = episodes.log.scores
    parts = torch.stack([reward.weight * torch.tensor(scores[reward.name]) for reward in rewards if reward.weight])
    if unscored := int(parts.isnan().all(0).sum()):
        logger.warning("Every reward returned None for %d of %d responses, which score 0.", unscored, parts.shape[1])
    return parts.nansum(0)


def _record(name: str, values: list[Any], episodes: Episodes) -> None:
    for value, completion in zip(values, episodes.sequences.completions, strict=True):
        if value is not None and not math.isfinite(value):
            response = episodes.tokenizer.decode(list(completion))
            raise FloatingPointError(
                f"The reward `{name}` is {value} for the response {response!r:.300}. Nothing was learned from it, "
                "and earlier checkpoints are intact. A function returns None where it does not apply; a model may "
                "need fp32."
            )
    episodes.log.scores[name] = [math.nan if value is None else value for value in values]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, so that a function can keep a client open, and apart from a notebook's own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
