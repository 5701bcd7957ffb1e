"""Scoring whole datasets with a reward model."""

from collections.abc import Callable
from functools import partial

from accelerate import PartialState
from torch import Tensor, nn
from tqdm import tqdm

from trl_tldr.models.compute.forward import SCORE_SKIPS, in_passes, scores
from trl_tldr.models.inspection import evaluation_mode, unwrap_model
from trl_tldr.models.processes import across_processes
from trl_tldr.models.sequences import Sequences

READS_CHATS = "trained_on_chats"  # a key in a reward model's config.json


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


def follow_transformers_scoring(scorer: nn.Module, eos_token_id: int) -> None:
    """If a model pads with EOS, transformers and so TRL score the token before. Ours record which they trained."""
    config = getattr(unwrap_model(scorer), "config", None)
    if config is not None and not hasattr(config, SCORE_SKIPS) and getattr(config, "pad_token_id", -1) == eos_token_id:
        setattr(config, SCORE_SKIPS, eos_token_id)
