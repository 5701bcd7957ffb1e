"""Saving what the policy wrote in training, and how it was rewarded."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.records import Row
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rewards.judge_scorer import verdicts_in
from trl_tldr.rollouts.episode import Episode
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER, SavedRollouts
from trl_tldr.trainers.ppo.batch import Batch
from trl_tldr.trainers.ppo.config import PPOConfig

logger = logging.getLogger(__name__)


class RolloutRecorder:
    """For one call of `train`. Every process calls it, and the main one writes."""

    def __init__(self, args: PPOConfig, tokenizer: Any) -> None:
        self.args, self.tokenizer = args, tokenizer
        self.saved = SavedRollouts(Path(args.output_dir, ROLLOUTS_FOLDER))
        self.size: int | None = None  # in bytes, known from the first step on

    def add(self, step: int, rollouts: Sequence[Sequence[Episode]], batch: Batch, earlier_episodes: int) -> None:
        """
        Args:
            step: From 1, as in the log.
            rollouts: This process's episodes, of each rollout that the step has sampled.
            batch: Those of all processes.
            earlier_episodes: How many the run has sampled before these.
        """
        if not self.args.max_rollouts_mb:
            return
        texts = [text for episodes in rollouts for text in gather_object(self._texts(episodes))]
        if not self.args.should_save:
            return
        if self.size is None:
            self.saved.remove_after(step - 1)  # what an interrupted run sampled after its checkpoint is sampled anew
            self.size = self.saved.size()
        self.size += self.saved.add(step, self._rows(step, texts, batch, earlier_episodes))
        if self.size > (limit := self.args.max_rollouts_mb * 1e6):
            self.size = self.saved.thin_to(limit)
            logger.info(
                "To stay under `max_rollouts_mb`, the saved rollouts now keep one prompt in %d.", self.saved.keep_every
            )

    def _texts(self, episodes: Sequence[Episode]) -> list[Row]:
        """As reward functions read them."""
        prompts = RewardInputs(episodes, self.tokenizer).prompts
        return [
            {
                "prompt": prompt.messages if isinstance(prompt, Chat) else prompt,
                "completion": episode.completion,
                "rewards": episode.rewards,
                "ended": episode.ended,
                "stop_reason": episode.stop_reason,
                **episode.conversation,
            }
            for episode, prompt in zip(episodes, prompts, strict=True)
        ]

    def _rows(self, step: int, texts: list[Row], batch: Batch, earlier_episodes: int) -> list[Row]:
        scores, lengths = batch.scores.tolist(), batch.lengths.tolist()
        kls = None if batch.kl is None else batch.kl.sum(1).tolist()
        verdicts = verdicts_in(batch.log, len(texts))
        return [
            {
                "step": step,
                "group": (earlier_episodes + number) // self.args.num_generations,
                **text,
                "score": None if math.isnan(scores[number]) else scores[number],
                "kl": None if kls is None else kls[number],
                "tokens": lengths[number],
                **verdicts[number],
            }
            for number, text in enumerate(texts)
        ]
