"""Training a judge: a classifier that sees both answers, in both orders (Zheng et al. 2023, appendix F)."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.classifier import JUDGE_FORMAT, PairFormat, choice_logits
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import unwrap_model
from trl_tldr.models.sequences import Sequences
from trl_tldr.trainers.batches import Batch, UnpaddedBatch
from trl_tldr.trainers.reward import Objective, RewardConfig, RewardTrainer

logger = logging.getLogger(__name__)

PER_PAIR = ("prompt_length", "is_tie")
OF_REWARDS = ("center_rewards", "odin", "record_margins", "balance_", "max_conf", "min_conf", "random_pair", "score_at")


@dataclass
class JudgeConfig(RewardConfig):
    """A reward model's settings, without those that are about its scores or its answers' lengths."""

    PAPER: ClassVar[dict[str, Any]] = RewardConfig.PAPER | {"center_rewards": False, "score_at_eos": False}

    def __post_init__(self) -> None:
        for spec in fields(self):
            if spec.name.startswith(OF_REWARDS) and getattr(self, spec.name) != spec.default:
                raise UserError(f"`{spec.name}` is for a reward model, not for a judge. Leave it out.")
        super().__post_init__()


def judge_rows(votes: Sequence[dict[str, Any]], layout: PairFormat) -> Dataset:
    """From `prompt`, `a`, `b` and `winner`. The chosen row has the winner first, and the rejected row has it second."""
    prompts = {text: layout.prompt(text) for text in {vote["prompt"] for vote in votes}}
    rows: list[dict[str, Any]] = []
    for vote in votes:
        (ids, is_cut), (better, worse) = prompts[vote["prompt"]], "ba" if vote["winner"] == "b" else "ab"
        sides = layout.answers(vote[better], vote[worse]), layout.answers(vote[worse], vote[better])
        rows.append(dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), (ids, *sides), strict=True)))
        rows[-1] |= {
            "prompt": str(vote["prompt"]),
            "prompt_length": len(ids),
            "is_tie": vote["winner"] == "tie",
            "is_cut": is_cut,
        }
    return Dataset.from_list(rows)


def judge_trainer(model: Any, args: JudgeConfig, layout: PairFormat, **named: Any) -> RewardTrainer:
    """A reward trainer whose loss is the cross-entropy over the choices, for `judge_rows` in this `layout`."""
    trainer = RewardTrainer(model, args, **named)
    trainer.require_own_loss("judge")
    setattr(unwrap_model(trainer.model).config, JUDGE_FORMAT, layout.settings)
    trainer.add_columns(_with_pair_columns, PER_PAIR)
    loss = partial(_choice_loss, trainer.processing_class.eos_token_id, args.pad_to_multiple_of)
    trainer.objective = Objective(_sequences, loss)
    return trainer


def _sequences(batch: UnpaddedBatch) -> Sequences:
    return Sequences.cut(batch.input_ids, batch.columns["prompt_length"].tolist() * 2)


def _choice_loss(
    eos: int, multiple_of: int | None, model: nn.Module, batch: UnpaddedBatch
) -> tuple[Tensor, dict[str, Tensor]]:
    logits = choice_logits(model, _sequences(batch), eos, multiple_of)
    labels = torch.cat([torch.where(batch.columns["is_tie"].cpu(), 2, slot) for slot in (0, 1)])
    loss = nn.functional.cross_entropy(logits, send(labels, logits.device))
    return loss, {"reward": logits[:, 0] - logits[:, 1]}


def _with_pair_columns(collate: Any, rows: list[dict[str, Any]]) -> Batch:
    return collate(rows) | {name: torch.tensor([row[name] for row in rows]) for name in PER_PAIR}
