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
from trl_tldr.models.inspection import bare
from trl_tldr.models.sequences import Sequences, unpad
from trl_tldr.trainers.pairs import Batch
from trl_tldr.trainers.reward import RewardConfig, RewardTrainer

logger = logging.getLogger(__name__)

PER_PAIR = ("prompt_length", "is_tie")
OF_REWARDS = ("center_rewards", "odin", "record_margins", "balance_", "max_conf", "min_conf", "random_pair", "score_at")


@dataclass
class JudgeConfig(RewardConfig):
    """A reward model's settings, without those that are about its scores or its answers' lengths."""

    PAPER: ClassVar[dict[str, Any]] = RewardConfig.PAPER | {"center_rewards": False, "score_at_eos": False}

    def __post_init__(self) -> None:
        for spec in (spec for spec in fields(self) if spec.name.startswith(OF_REWARDS)):
            if getattr(self, spec.name) != spec.default:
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


class JudgeTrainer(RewardTrainer):
    """Cross-entropy over the choices, for `judge_rows` in this `layout`."""

    def __init__(self, model: Any, args: JudgeConfig, layout: PairFormat, **named: Any) -> None:
        super().__init__(model, args, **named)
        self._require_own_loss("judge")
        setattr(bare(self.model).config, JUDGE_FORMAT, layout.settings)
        self.data_collator = partial(_with_pair_columns, self.data_collator)
        self._set_signature_columns_if_needed()
        self._signature_columns += PER_PAIR

    def _sequences(self, batch: Batch) -> Sequences:
        return Sequences.cut(unpad(batch["input_ids"], batch["attention_mask"]), batch["prompt_length"].tolist() * 2)

    def _pair_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        eos, is_tie = self.processing_class.eos_token_id, batch["is_tie"].cpu()
        logits = choice_logits(model, self._sequences(batch), eos, self.args.pad_to_multiple_of)
        labels = torch.cat([torch.where(is_tie, 2, slot) for slot in (0, 1)])
        loss = nn.functional.cross_entropy(logits, send(labels, logits.device))
        return loss, {"reward": logits[:, 0] - logits[:, 1]}


def _with_pair_columns(collate: Any, rows: list[dict[str, Any]]) -> Batch:
    return collate(rows) | {name: torch.tensor([row[name] for row in rows]) for name in PER_PAIR}
