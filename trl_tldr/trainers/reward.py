"""Reward modelling."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, set_seed
from transformers.modeling_outputs import SequenceClassifierOutput
from trl.trainer.reward_trainer import DataCollatorForPreference

from trl_tldr.data.chat.for_trl import is_conversational
from trl_tldr.data.rankings import RANKING
from trl_tldr.data.references import encode_references
from trl_tldr.data.streams import column_names
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import SCORE_SKIPS, score_offset, scores
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import reads_last_token, unwrap_model
from trl_tldr.models.scoring import READS_CHATS
from trl_tldr.models.sequences import Sequences, split_pairs
from trl_tldr.models.sharding import is_sharded, unshard
from trl_tldr.models.weights.loading import (
    adapter_config,
    config_of,
    lacks_classifier,
    load_reward_model,
    save_adapter_scoring,
)
from trl_tldr.models.weights.two_heads import add_length_head, drop_length_head, two_heads_of, without_length_head
from trl_tldr.objectives.preferences import preference_loss
from trl_tldr.trainers import odin
from trl_tldr.trainers.batches import Batch, UnpaddedBatch
from trl_tldr.trainers.centring import center_scores, forget_centring
from trl_tldr.trainers.common import as_config
from trl_tldr.trainers.config import option
from trl_tldr.trainers.margins import MarginRecord
from trl_tldr.trainers.offline import LOSS_WEIGHT, LossFunction, OfflineTrainer, without_limit
from trl_tldr.trainers.pairs import (
    PairConfig,
    by_side,
    each_response_once,
    grouping_sampler,
    pair_weights,
    prepare_pairs,
    require_groupable,
)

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
    record_margins: bool = option(False, "Save each pair's margin in each epoch, for cartography.")
    odin: bool = option(False, "Train a second head to take up length, and keep only the first.")
    odin_length_weight: float = option(1.0, "Weight of ODIN's correlations with length.")
    odin_orthogonality_weight: float = option(1.0, "Weight of the overlap of ODIN's two heads.")

    PAPER: ClassVar[dict[str, Any]] = PairConfig.PAPER | {
        "head_init": "scaled_normal",
        "score_at_eos": True,
        "center_rewards": True,
    }

    def __post_init__(self) -> None:
        self.require_between(0, math.inf, "odin_length_weight", "odin_orthogonality_weight")
        self.require_needed("odin", "odin_length_weight", "odin_orthogonality_weight")
        super().__post_init__()

    def against_rankings(self) -> dict[str, Any]:
        return super().against_rankings() | {"`odin`": self.odin}


class Objective(NamedTuple):
    """How a batch of pairs is read, and its loss. The statistics must include each row's `reward`."""

    sequences: Callable[[UnpaddedBatch], Sequences]
    loss: LossFunction


class RewardTrainer(OfflineTrainer, trl.RewardTrainer):
    """TRL's `RewardTrainer`, computing a pair's prompt once.

    ```python
    args = RewardConfig.paper(output_dir="reward", group_by_prompt=True)
    RewardTrainer("sft", args, train_dataset=comparisons, reference_dataset=completions).train()
    ```

    It takes TRL's arguments and datasets, rankings, and rows of `prompt_ids`, `chosen_ids` and `rejected_ids`.

    Args:
        reference_dataset: The prompts and completions that `center_rewards` makes average 0. By default, the
            training set's chosen completions.
    """

    _default_collator = DataCollatorForPreference
    _sides = 2

    def __init__(self, model: Any, args: Any = None, *others: Any, reference_dataset: Any = None, **named: Any) -> None:
        self.pair_counts: dict[str, int] = {}  # what the controls on the data did
        args = as_config(RewardConfig, args, model, "Reward")
        super().__init__(_with_any_head(model, args), args, *others, **named)
        require_groupable(self.train_dataset, self.args)
        self.objective = Objective(_shared_prompts, self._pair_loss)
        setattr(unwrap_model(self.model).config, READS_CHATS, self._trains_on_chats)
        self._choose_scored_token()
        if self.args.head_init == "scaled_normal":
            self._initialise_head()
        if self.args.odin:
            self.require_own_loss("odin")
            odin.require_fit_for_odin(
                self.args, len(self.train_dataset) if hasattr(self.train_dataset, "__len__") else None
            )
            unshard(unwrap_model(self.model).score)
            add_length_head(self.model, self.args.seed)
            self.add_columns(odin.with_prompt_lengths, [odin.PROMPT_LENGTH])
        if self.args.odin or self.args.center_rewards:
            self.learner.prepare_to_unshard(self.model)
        self.margins = MarginRecord()
        if self.args.record_margins:
            self.add_callback(self.margins)
        self._references, self._is_trained = None, False
        if self.args.center_rewards:
            self.require_own_loss("center_rewards")
            self._references = self._read_references(reference_dataset)
        elif reference_dataset is not None:
            raise UserError("`reference_dataset` is only used for centring. Set `center_rewards=True`, or omit it.")

    def add_columns(self, collate: Callable[[Any, list[Any]], Batch], names: Sequence[str]) -> None:
        """Keep these columns of the data. `collate` takes the collator so far and the rows, and adds them."""
        self.data_collator: Any = partial(collate, self.data_collator)
        self._set_signature_columns_if_needed()
        self._signature_columns += names

    def _options_left_to_trl(self) -> dict[str, Any]:
        return super()._options_left_to_trl() | {
            "a model that is not a decoder with `score`": not reads_last_token(self.model)
        }

    def _choose_scored_token(self) -> None:
        config, tokenizer = unwrap_model(self.model).config, self.processing_class
        vars(config).pop(SCORE_SKIPS, None)
        if tokenizer.pad_token_id != tokenizer.eos_token_id:
            return
        if self.args.score_at_eos:
            self.require_own_loss("score_at_eos")
            setattr(config, SCORE_SKIPS, None)
        else:
            setattr(config, SCORE_SKIPS, tokenizer.eos_token_id)  # so that PPO reads the token that was trained

    @torch.no_grad()
    def _initialise_head(self) -> None:
        head = getattr(unwrap_model(self.model), "score", None)
        if head is None:
            raise UserError(
                f"`head_init` needs a head named `score`, which {type(unwrap_model(self.model)).__name__} lacks."
            )
        unshard(head)
        generator = torch.Generator().manual_seed(self.args.seed)
        head.weight.copy_(torch.randn(head.weight.shape, generator=generator) / (head.weight.shape[1] + 1) ** 0.5)

    def _read_references(self, reference_dataset: Any) -> Sequences:
        if reference_dataset is not None:
            references = encode_references(reference_dataset, self.processing_class)
            return Sequences(references.prompt_ids, references.completion_ids)
        if not hasattr(self.train_dataset, "__len__"):
            raise UserError("With a streamed training set, `center_rewards` needs a `reference_dataset`.")
        logger.warning("There is no `reference_dataset`, so scores will be centred on the chosen completions.")
        return Sequences.cut([tuple(ids) for ids in self.train_dataset["chosen_ids"]], [1] * len(self.train_dataset))

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        pairs, counts = prepare_pairs(self._tokenized, dataset, processing_class, args, dataset_name)
        self.pair_counts |= counts
        return pairs

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.group_by_prompt:
            return grouping_sampler(self.train_dataset, self.args)
        return super()._get_train_sampler(train_dataset)

    def _tokenized(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if dataset_name == "train":
            self._trains_on_chats = _holds_chats(next(iter(dataset), {}), processing_class)
        if args.odin:
            dataset = dataset.map(odin.prompt_length, fn_kwargs={"tokenizer": processing_class})
        if {"prompt_ids", "chosen_ids", "rejected_ids"} <= set(column_names(dataset)):
            dataset = dataset.map(_join_tokens, remove_columns="prompt_ids")
        if args.max_length is not None and not isinstance(dataset, Dataset):
            uncut = super()._prepare_dataset(dataset, processing_class, without_limit(args), dataset_name)
            dataset = self._counting_long_rows(dataset_name, uncut, args.max_length)
        kept = super()._prepare_dataset(dataset, processing_class, args, dataset_name)
        if args.max_length is not None and isinstance(dataset, Dataset):
            self._report_rows(dataset_name, dataset, kept)
        return kept

    def _sequences(self, batch: UnpaddedBatch) -> Sequences:
        return self.objective.sequences(batch)

    def _rewards(self, model: nn.Module, batch: UnpaddedBatch) -> Tensor:
        sequences, places = each_response_once(self._sequences(batch), batch)
        return scores(model, sequences, self.args.pad_to_multiple_of)[places] + score_offset(model)

    def _pair_loss(self, model: nn.Module, batch: UnpaddedBatch) -> tuple[Tensor, dict[str, Tensor]]:
        args, rewards = self.args, self._rewards(model, batch)
        ranked, loss = rewards, rewards.new_zeros(())
        if args.odin and model.training and (heads := two_heads_of(model)) is not None:
            length_rewards, overlap = heads.take_others()
            ranked = rewards + length_rewards
            loss = args.odin_length_weight * odin.correlation_term(rewards, length_rewards, batch)
            loss = loss + args.odin_orthogonality_weight * overlap
        chosen, rejected = ranked.chunk(2)
        weights = pair_weights(batch, model.training)
        loss = loss + preference_loss(chosen, rejected, batch.columns.get("margin", 0.0), weights)
        if args.center_rewards_coefficient is not None:
            loss = loss + args.center_rewards_coefficient * (weights * rewards.view(2, -1).sum(0).square()).mean()
        return loss, {"reward": rewards}

    @property
    def _regroups(self) -> bool:
        return self.args.odin or super()._regroups

    def _weighted_passes(self, batches: list[UnpaddedBatch], max_tokens: int | None) -> list[UnpaddedBatch]:
        passes = super()._weighted_passes(batches, max_tokens)
        if not self.args.odin:
            return passes
        with self.learner.unsharded(self.model) as model, torch.no_grad(), self.accelerator.autocast():
            stats = [self._both_rewards_and_lengths(model, batch) for batch in passes]
        self.learner.has_synced = True
        slopes, metrics = odin.slopes_over_step(stats, self.args.process_index)
        self._record(metrics, torch.zeros(()))
        return [batch.with_columns(extra) for batch, extra in zip(passes, slopes, strict=True)]

    def _both_rewards_and_lengths(self, model: nn.Module, batch: UnpaddedBatch) -> Tensor:
        quality, heads = self._rewards(model, batch), two_heads_of(model)
        assert heads is not None
        return torch.stack([quality, heads.take_others()[0], send(odin.answer_lengths(batch), quality.device)], 1)

    def _metrics_of(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        chosen, rejected = by_side(rows)
        rewards, margins = torch.cat([chosen["reward"], rejected["reward"]]), chosen["reward"] - rejected["reward"]
        return {
            "min_reward": rewards.min(),
            "mean_reward": rewards.mean(),
            "max_reward": rewards.max(),
            "accuracy": (margins > 0).double().mean(),
            "margin": margins.mean(),
        }

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch | UnpaddedBatch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if self._left_to_trl:
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        else:
            inputs = self._unpadded(inputs)
            loss, stats = self._own_loss(self.objective.loss, model, inputs)
            outputs = SequenceClassifierOutput(logits=stats["reward"][:, None])
        if self.args.record_margins and model.training:
            batch = self._unpadded(inputs)
            if LOSS_WEIGHT not in batch.columns:  # a step's passes are recorded when it is done
                self._record_margins(batch, outputs.logits.detach().flatten())
        return (loss, outputs) if return_outputs else loss

    def _record_step(self, passes: list[UnpaddedBatch], stats: list[dict[str, Tensor]]) -> None:
        super()._record_step(passes, stats)
        for batch, own in zip(passes, stats[len(stats) - len(passes) :], strict=True):  # idle passes come first
            self._record_margins(batch, own["reward"])

    def _record_margins(self, batch: UnpaddedBatch, rewards: Tensor) -> None:
        if self.args.record_margins:
            chosen, rejected = rewards.chunk(2)
            self.margins.add(batch.input_ids, (chosen - rejected).tolist(), int(self.state.epoch or 0))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.args.record_margins:
            self.margins.start_from(checkpoint)  # the one step of resuming that every engine takes
        super()._load_optimizer_and_scheduler(checkpoint)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.odin and self._is_trained:
            raise UserError("ODIN's length head went when training ended. To train again, make a new trainer.")
        forget_centring(self.model)
        output = super().train(*args, **kwargs)
        self._is_trained = True
        if (heads := two_heads_of(self.model)) is not None and not is_sharded(self.model):  # else `_save` leaves it out
            drop_length_head(heads)
        if self._references is not None:
            with self.learner.unsharded(self.model) as model, self.accelerator.autocast():
                center_scores(model, self._references, self.args)
        return output

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, without_length_head(state_dict) if state_dict and self._is_trained else state_dict)
        if self.args.should_save:
            save_adapter_scoring(self.model, output_dir or self.args.output_dir)
            if self.args.record_margins:
                self.margins.write(output_dir or self.args.output_dir)


def _shared_prompts(batch: UnpaddedBatch) -> Sequences:
    rankings = batch.columns[RANKING].tolist() if RANKING in batch.columns else ()
    return split_pairs(batch.input_ids[: len(batch)], batch.input_ids[len(batch) :], rankings)


def _with_any_head(model: Any, args: RewardConfig) -> Any:
    """TRL can load only those architectures for which transformers has a classifier."""
    if not isinstance(model, str) or args.model_init_kwargs or getattr(args, "trust_remote_code", False):
        return model
    if adapter_config(model) or type(config := config_of(model)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return model
    set_seed(args.seed)
    return load_reward_model(model, new_head=lacks_classifier(config))


def _holds_chats(row: dict[str, Any], tokenizer: Any) -> bool | None:
    """None if it cannot be told, as of bare token ids or of text that was put through a template beforehand."""
    if is_conversational(row):
        return True
    texts = [row[name] for name in ("prompt", "chosen") if isinstance(row.get(name), str)]
    markers = set(tokenizer.all_special_tokens) - {tokenizer.eos_token}
    return False if texts and not any(marker in text for marker in markers for text in texts) else None


def _join_tokens(row: dict[str, Any]) -> dict[str, list[int]]:
    return {side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")}
