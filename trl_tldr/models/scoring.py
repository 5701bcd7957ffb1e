"""Scoring whole datasets with a reward model, and centring it."""

import logging
from collections.abc import Callable
from functools import partial
from statistics import fmean

from accelerate import PartialState
from torch import Tensor, nn
from tqdm import tqdm

from trl_tldr.models.compute.forward import SCORE_OFFSET, SCORE_SKIPS, in_passes, score_offset, scores
from trl_tldr.models.inspection import bare, evaluation_mode
from trl_tldr.models.processes import across_processes
from trl_tldr.models.sequences import Sequences

logger = logging.getLogger(__name__)


def progress_bar(title: str | None, total: int) -> tqdm:
    """A bar with the time left, on the main process only. No title, no bar."""
    return tqdm(desc=title, total=total, leave=False, disable=title is None or not PartialState().is_main_process)


def measure_all(
    function: Callable[[Sequences], Tensor],
    model: nn.Module,
    sequences: Sequences,
    max_tokens: int | None,
    title: str | None,
) -> list[float]:
    """One number per entry, computed in bounded passes and shared out among the processes."""

    def measure(share: range) -> list[float]:
        with evaluation_mode(model), progress_bar(title, len(share)) as bar:
            return in_passes(function, model, sequences.select(share), max_tokens, bar.update).tolist()

    return across_processes(measure, len(sequences))


def score_all(scorer: nn.Module, sequences: Sequences, max_tokens: int | None, title: str | None = None) -> list[float]:
    return measure_all(partial(scores, scorer), scorer, sequences, max_tokens, title)


def may_score_before_eos(scorer: nn.Module, eos_token_id: int | None) -> bool:
    """Whether a model trained elsewhere pads with EOS. transformers, and so TRL, then scores the token before it."""
    config = getattr(bare(scorer), "config", None)
    return getattr(config, "pad_token_id", -1) == eos_token_id and not hasattr(config, SCORE_SKIPS)


def follow_transformers_scoring(scorer: nn.Module, eos_token_id: int) -> None:
    if may_score_before_eos(scorer, eos_token_id):
        setattr(bare(scorer).config, SCORE_SKIPS, eos_token_id)


def warn_if_scored_token_is_unknown(scorer: nn.Module, eos_token_id: int | None) -> None:
    if may_score_before_eos(scorer, eos_token_id):
        logger.warning(
            "The reward model pads with EOS, and will be read at EOS. If TRL's RewardTrainer trained it that way, it "
            "learned to score the token before: set its `config.%s = %s`, or in a recipe `reward.score_at_eos: false`.",
            SCORE_SKIPS,
            eos_token_id,
        )


def center_scores(scorer: nn.Module, references: Sequences, max_tokens: int | None, title: str | None = None) -> float:
    """Store the offset at which the references average a score of 0, and return it."""
    offset = score_offset(scorer) + fmean(score_all(scorer, references, max_tokens, title))
    setattr(bare(scorer).config, SCORE_OFFSET, offset)
    return offset
