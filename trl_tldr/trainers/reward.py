"""Reward modelling."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import trl
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput
from trl.trainer.reward_trainer import DataCollatorForPreference

from trl_tldr.errors import UserError
from trl_tldr.models.forward import SCORE_OFFSET, SCORE_SKIPS, score_offset, scores
from trl_tldr.models.inspection import bare, is_decoder
from trl_tldr.models.loading import save_adapter_scoring
from trl_tldr.models.scoring import center_scores
from trl_tldr.models.sequences import Sequences, split_pairs, unpad
from trl_tldr.models.sharding import unshard
from trl_tldr.objectives.preferences import preference_loss
from trl_tldr.trainers.common import as_config
from trl_tldr.trainers.config import option
from trl_tldr.trainers.pairs import Batch, PairConfig, PairTrainer
from trl_tldr.trainers.references import reference_sequences

logger = logging.getLogger(__name__)


@dataclass
class RewardConfig(PairConfig, trl.RewardConfig):
    """TRL's `RewardConfig`, with the paper's details as further fields. `RewardConfig.paper()` turns them on."""

    head_init: Literal["default", "scaled_normal"] = option(
        "default", "Keep the head's weights, or draw them from a normal with standard deviation 1/√(width + 1)."
    )
    score_at_eos: bool = option(
        False, "Read the score at EOS even if the tokenizer pads with EOS. TRL then reads it one token earlier."
    )
    center_rewards: bool = option(False, "After training, store the offset at which `reference_dataset` averages 0.")

    PAPER: ClassVar[dict[str, Any]] = PairConfig.PAPER | {
        "head_init": "scaled_normal",
        "score_at_eos": True,
        "center_rewards": True,
    }


class RewardTrainer(PairTrainer, trl.RewardTrainer):
    """TRL's `RewardTrainer`, computing a pair's prompt once.

    ```python
    args = RewardConfig.paper(output_dir="reward", group_by_prompt=True)
    RewardTrainer("sft", args, train_dataset=comparisons, reference_dataset=summaries).train()
    ```

    It takes TRL's arguments and datasets, and also rows of `prompt_ids`, `chosen_ids` and `rejected_ids`.

    Args:
        reference_dataset: The prompts and completions that `center_rewards` makes average 0. By default, the
            training set's chosen completions.
    """

    _default_collator = DataCollatorForPreference

    def __init__(self, model: Any, args: Any = None, *others: Any, reference_dataset: Any = None, **named: Any) -> None:
        super().__init__(model, as_config(RewardConfig, args, model, "Reward"), *others, **named)
        self._choose_scored_token()
        if self.args.head_init == "scaled_normal":
            self._initialise_head()
        self._references = None
        if self.args.center_rewards:
            self._require_own_loss("center_rewards")
            self.allow_whole(self.model)
            self._references = self._read_references(reference_dataset)
        elif reference_dataset is not None:
            raise UserError("`reference_dataset` is only used for centring. Set `center_rewards=True`, or omit it.")

    def _options_left_to_trl(self) -> dict[str, Any]:
        reads_last_token = hasattr(bare(self.model), "score") and is_decoder(self.model)
        return super()._options_left_to_trl() | {"a model that is not a decoder with `score`": not reads_last_token}

    def _choose_scored_token(self) -> None:
        config, tokenizer = bare(self.model).config, self.processing_class
        vars(config).pop(SCORE_SKIPS, None)
        if tokenizer.pad_token_id != tokenizer.eos_token_id:
            return
        if self.args.score_at_eos:
            self._require_own_loss("score_at_eos")
            setattr(config, SCORE_SKIPS, None)
        else:
            setattr(config, SCORE_SKIPS, tokenizer.eos_token_id)  # so that PPO reads the token that was trained

    @torch.no_grad()
    def _initialise_head(self) -> None:
        head = getattr(bare(self.model), "score", None)
        if head is None:
            raise UserError(f"`head_init` needs a head named `score`, which {type(bare(self.model)).__name__} lacks.")
        unshard(head)
        generator = torch.Generator().manual_seed(self.args.seed)
        head.weight.copy_(torch.randn(head.weight.shape, generator=generator) / (head.weight.shape[1] + 1) ** 0.5)

    def _read_references(self, reference_dataset: Any) -> Sequences:
        if reference_dataset is not None:
            return reference_sequences(reference_dataset, self.processing_class)
        if not hasattr(self.train_dataset, "__len__"):
            raise UserError("With a streamed training set, `center_rewards` needs a `reference_dataset`.")
        logger.warning("There is no `reference_dataset`, so scores will be centred on the chosen completions.")
        return Sequences.cut([tuple(ids) for ids in self.train_dataset["chosen_ids"]], [1] * len(self.train_dataset))

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if {"prompt_ids", "chosen_ids", "rejected_ids"} <= set(dataset.column_names or ()):
            dataset = dataset.map(_join_tokens, remove_columns="prompt_ids", desc="Joining tokens")
        kept = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        if args.max_length is not None:
            self._report_rows(dataset_name, dataset, kept)
        return kept

    def _sequences(self, batch: Batch) -> Sequences:
        rows = unpad(batch["input_ids"], batch["attention_mask"])
        return split_pairs(rows[: len(rows) // 2], rows[len(rows) // 2 :])

    def _pair_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        rewards = scores(model, self._sequences(batch), self.args.pad_to_multiple_of) + score_offset(model)
        chosen, rejected = rewards.chunk(2)
        loss = preference_loss(chosen, rejected, batch.get("margin", 0.0))
        if self.args.center_rewards_coefficient is not None:
            loss = loss + self.args.center_rewards_coefficient * (chosen + rejected).square().mean()
        return loss, {"reward": rewards}

    def _pair_metrics(self, chosen: dict[str, Tensor], rejected: dict[str, Tensor]) -> dict[str, Tensor]:
        rewards, margins = torch.cat([chosen["reward"], rejected["reward"]]), chosen["reward"] - rejected["reward"]
        return {
            "min_reward": rewards.min(),
            "mean_reward": rewards.mean(),
            "max_reward": rewards.max(),
            "accuracy": (margins > 0).double().mean(),
            "margin": margins.mean(),
        }

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self._left_to_trl:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, figures = self._own_loss(model, inputs)
        return (loss, SequenceClassifierOutput(logits=figures["reward"][:, None])) if return_outputs else loss

    def train(self, *args: Any, **kwargs: Any) -> Any:
        vars(bare(self.model).config).pop(SCORE_OFFSET, None)  # an offset holds only for the weights it was taken on
        output = super().train(*args, **kwargs)
        if self._references is not None:
            with self.whole(self.model) as model, self.accelerator.autocast():
                title = None if self.args.disable_tqdm else "Centring"
                center_scores(model, self._references, self._tokens_per_pass, title)
        return output

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            save_adapter_scoring(self.model, output_dir or self.args.output_dir)


def _join_tokens(row: dict[str, Any]) -> dict[str, list[int]]:
    return {side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")}
