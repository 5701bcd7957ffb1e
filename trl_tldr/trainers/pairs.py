"""What the reward and DPO trainers share: pairs of one prompt can meet in a step, and in a pass."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from datasets import Dataset
from torch import Tensor, nn

from trl_tldr.data.tokens import common_prefix
from trl_tldr.errors import UserError
from trl_tldr.models.compute.experts import router_losses
from trl_tldr.models.compute.passes import both_sides, passes_for
from trl_tldr.trainers.chats import PAIR, as_trl_reads, keeping_text
from trl_tldr.trainers.config import CommonConfig, option
from trl_tldr.trainers.offline import Batch, OfflineTrainer
from trl_tldr.trainers.pair_controls import controlled
from trl_tldr.trainers.samplers import GroupSampler

MOST_RANDOM_PAIRS = 10  # for each real one. More is likely a percentage


@dataclass
class PairConfig(CommonConfig):
    group_by_prompt: bool = option(False, "Put the pairs of one prompt in one step, and compute that prompt once.")
    max_tokens_per_pass: int | None = option(
        None, "Most tokens in one forward pass. By default, the device and its free memory decide."
    )

    balance_lengths: bool = option(False, "Drop pairs until the longer answer wins as often as it loses, bin by bin.")
    balance_bin_width: int = option(10, "Tokens of length difference in one bin of `balance_lengths`.")
    max_confidence: float | None = option(None, "Drop the easy pairs: those whose mean margin is this or more.")
    min_confidence: float | None = option(None, "Drop the pairs whose mean margin is this or less.")
    confidence_from: str | None = option(None, "The folder of a reward model that trained with `record_margins`.")
    random_pair_share: float = option(0.0, "Add this share of pairs in which an answer to another prompt loses.")

    PAPER: ClassVar[dict[str, Any]] = CommonConfig.PAPER | {"global_batch_size": 64, "max_length": 638}

    def __post_init__(self) -> None:
        self.require_positive("max_tokens_per_pass", "balance_bin_width")
        self.require_between(0, MOST_RANDOM_PAIRS, "random_pair_share")
        self.require_needed("balance_lengths", "balance_bin_width")
        if self.confidence_from is not None and not self.truncates_by_confidence:
            raise UserError("`confidence_from` has no effect without `max_confidence` or `min_confidence`.")
        super().__post_init__()
        if self.group_by_prompt and self.train_sampling_strategy not in ("random", "sequential"):
            raise UserError(
                f"`group_by_prompt` and `train_sampling_strategy={self.train_sampling_strategy!r}` both decide the "
                "order of the pairs. Turn one of them off."
            )

    @property
    def truncates_by_confidence(self) -> bool:
        return self.max_confidence is not None or self.min_confidence is not None


class PairTrainer(OfflineTrainer):
    """A subclass says where the prompts are, and gives the loss and the metrics.

    In TRL's batches, token tensors hold the chosen rows and then the rejected; the others hold one entry a pair.
    """

    _sides = 2

    def _pair_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss, and figures with one entry per row of the batch."""
        raise NotImplementedError

    def _pair_metrics(self, chosen: dict[str, Tensor], rejected: dict[str, Tensor]) -> dict[str, Tensor]:
        """TRL's metrics, from the figures of `_pair_loss`."""
        raise NotImplementedError

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.pair_counts: dict[str, int] = {}  # what the controls on the data did
        super().__init__(*args, **kwargs)
        if self.args.group_by_prompt and not isinstance(self.train_dataset, Dataset):
            raise UserError("`group_by_prompt` has to see all rows, so it cannot take a streamed dataset.")

    def _tokenized(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        return super()._prepare_dataset(dataset, processing_class, args, dataset_name)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        dataset, processing_class = as_trl_reads(dataset, PAIR), keeping_text(processing_class)
        prepare = partial(self._tokenized, processing_class=processing_class, args=args, dataset_name=dataset_name)
        if dataset_name != "train" or not (
            args.truncates_by_confidence or args.balance_lengths or args.random_pair_share
        ):
            return prepare(dataset)
        pairs, self.pair_counts = controlled(dataset, prepare, rows_by_prompt, args)
        return pairs

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if not self.args.group_by_prompt:
            return super()._get_train_sampler(train_dataset)
        return GroupSampler(rows_by_prompt(self.train_dataset), self.args)

    @property
    def _regroups(self) -> bool:
        return self.args.group_by_prompt or super()._regroups

    def _regrouped(self, batches: list[Batch], tokens: int) -> list[Batch]:
        step = join_batches(batches)
        passes = passes_for([self.model], self._sequences(step), tokens, paired=True)
        return [select_pairs(step, pairs) for pairs in passes]

    def _first_rows(self, batch: Batch, count: int) -> Batch:
        return select_pairs(batch, list(range(min(count, self._count_rows(batch)))))

    def _own_loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with self.accelerator.autocast(), router_losses(model) as routed:
            loss, figures = self._pair_loss(model, batch)
        return self._finish_pass(loss, figures, batch, routed), figures

    def _metrics_of(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._pair_metrics(*({name: both[:, side] for name, both in rows.items()} for side in (0, 1)))


def rows_by_prompt(dataset: Dataset) -> list[list[int]]:
    """Row numbers, grouped by the prompt column or, without one, by the tokens that a pair's rows start with."""
    column = next((name for name in ("prompt", "prompt_ids") if name in dataset.column_names), None)
    if column is None:
        prompts = (common_prefix(*pair) for pair in zip(dataset["chosen_ids"], dataset["rejected_ids"], strict=True))
    else:
        prompts = dataset[column]
    groups = defaultdict(list)
    for row, prompt in enumerate(prompts):
        groups[hashlib.sha256(repr(prompt).encode()).digest()].append(row)
    return list(groups.values())


def join_batches(batches: list[Batch]) -> Batch:
    width = max(batch["input_ids"].shape[1] for batch in batches)

    def join(parts: list[Tensor]) -> Tensor:
        if parts[0].dim() == 1:
            return torch.cat(parts)
        padded = [nn.functional.pad(part, (0, width - part.shape[1])) for part in parts]
        return torch.cat([part.view(2, -1, width) for part in padded], dim=1).flatten(0, 1)

    return {name: join([batch[name] for batch in batches]) for name in batches[0]}


def select_pairs(batch: Batch, pairs: list[int]) -> Batch:
    rows = both_sides(pairs, len(batch["input_ids"]) // 2)
    return {name: values[pairs if values.dim() == 1 else rows] for name, values in batch.items()}
