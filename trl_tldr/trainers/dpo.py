"""Direct preference optimisation."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from torch import Tensor, nn
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.utils import use_adapter

from trl_tldr.data.streams import column_names
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import in_passes, token_logprobs, token_stats
from trl_tldr.models.compute.layers import layer_options
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import disable_dropout, evaluation_mode
from trl_tldr.models.processes import across_processes
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.methods import leaves_base_as_it_is
from trl_tldr.models.weights.precision import computing_in_fp32, widen_trained
from trl_tldr.models.weights.roles import held_for_autocast
from trl_tldr.objectives.length import length_margin
from trl_tldr.objectives.preferences import implicit_rewards, preference_loss
from trl_tldr.trainers.batches import Batch, UnpaddedBatch
from trl_tldr.trainers.common import as_config
from trl_tldr.trainers.config import option
from trl_tldr.trainers.dpo_reference import starting_copy, with_adapter
from trl_tldr.trainers.engines import engine_of, half_precision
from trl_tldr.trainers.offline import OfflineTrainer, row_lengths, without_limit
from trl_tldr.trainers.pairs import PairConfig, by_side, prepare_pairs, require_groupable, rows_by_prompt
from trl_tldr.trainers.samplers import GroupSampler

LATER_ARGUMENTS = list(inspect.signature(trl.DPOTrainer).parameters)[3:]  # after `args`
PRECOMPUTED_PAIRS_AT_ONCE = 256  # in passes of bounded size


@dataclass
class DPOConfig(PairConfig, trl.DPOConfig):
    """TRL's `DPOConfig`, with the paper's details as further fields. `DPOConfig.paper()` turns them on."""

    length_regularization: float = option(0.0, "α: add α · (chosen − rejected tokens) to a pair's margin in the loss.")

    PAPER: ClassVar[dict[str, Any]] = PairConfig.PAPER | {"beta": 0.05}

    def __post_init__(self) -> None:
        self.require_positive("beta")
        self.require_between(0, math.inf, "length_regularization")
        super().__post_init__()
        if self.label_smoothing and self.loss_type == ["sigmoid"]:
            raise UserError(
                "The sigmoid loss does not read `label_smoothing`. Use `loss_type='robust'`, or leave it out."
            )


def _prepare_frozen(reference: Any, policy: Any, args: DPOConfig) -> Any:
    """In the precision that it computes in. An engine sees to that itself, and a moving average needs fp32."""
    dtype = half_precision(args)
    if not isinstance(reference, nn.Module) or dtype is None or engine_of(args) or args.sync_ref_model:
        return reference
    return held_for_autocast(reference, dtype, args.device, policy if isinstance(policy, nn.Module) else None)


class DPOTrainer(OfflineTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, computing a pair's prompt once and the LM head on completions only.

    ```python
    DPOTrainer("sft", args=DPOConfig.paper(output_dir="dpo", group_by_prompt=True), train_dataset=comparisons).train()
    ```

    It takes TRL's arguments and datasets, and also rows of `prompt_ids`, `chosen_ids` and `rejected_ids`.
    """

    _default_collator = DataCollatorForPreference
    _sides = 2

    def __init__(self, model: Any, ref_model: Any = None, args: Any = None, *others: Any, **named: Any) -> None:
        self.pair_counts: dict[str, int] = {}  # what the controls on the data did
        args = as_config(DPOConfig, args, model, "DPO")
        named = dict(zip(LATER_ARGUMENTS, others, strict=False)) | named
        if ref_model is None and (peft_config := named.get("peft_config")) and not leaves_base_as_it_is(peft_config):
            model = with_adapter(model, named.pop("peft_config"), named.pop("quantization_config", None), args)
        is_adapted = named.get("peft_config") is not None
        if (
            isinstance(model, nn.Module)
            and not is_adapted
            and widen_trained(model)
            and isinstance(ref_model, nn.Module)
        ):
            ref_model = ref_model.float() if args.sync_ref_model or engine_of(args) else computing_in_fp32(ref_model)
        if ref_model is None and not is_adapted:
            ref_model = starting_copy(model, args)
        super().__init__(model, _prepare_frozen(ref_model, model, args), args, **named)
        require_groupable(self.train_dataset, self.args)
        if (
            frozen := _prepare_frozen(self.ref_model, self.model, args)
        ) is not self.ref_model:  # TRL has loaded one itself
            self.accelerator._models.remove(self.ref_model)
            self.ref_model: Any = frozen
        if self.args.disable_dropout and self.ref_model is not None:
            disable_dropout(self.ref_model)
        if self.args.length_regularization:
            self.require_own_loss("length_regularization")

    @property
    def _frozen_models(self) -> list[nn.Module]:
        return [] if self.ref_model is None else [self.ref_model]

    def _options_left_to_trl(self) -> dict[str, Any]:
        return super()._options_left_to_trl() | {
            "`loss_type`": list(self.args.loss_type) != ["sigmoid"],
            "`loss_weights`": self.args.loss_weights is not None,
            "`f_divergence_type`": self.args.f_divergence_type != "reverse_kl",
            "`ld_alpha`": self.args.ld_alpha is not None,
            "`use_weighting`": self.args.use_weighting,
        }

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        pairs, counts = prepare_pairs(self._tokenized, dataset, processing_class, args, dataset_name)
        self.pair_counts |= counts
        return pairs

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        if self.args.group_by_prompt:
            return GroupSampler(rows_by_prompt(self.train_dataset), self.args)
        return super()._get_train_sampler(train_dataset)

    def _tokenized(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        self._note_chats(dataset_name, dataset)
        limit, sides = args.max_length, ["prompt_ids", "chosen_ids", "rejected_ids"]
        if not set(sides) <= set(column_names(dataset)):
            dataset = super()._prepare_dataset(dataset, processing_class, without_limit(args), dataset_name)
        if limit is None:
            return dataset
        kept = dataset if isinstance(dataset, Dataset) else self._counting_long_rows(dataset_name, dataset, limit)
        if args.truncation_mode == "keep_start":
            kept = kept.filter(lambda prompt: len(prompt) < limit, input_columns="prompt_ids")
        if isinstance(dataset, Dataset):
            self._report_rows(dataset_name, dataset, kept, shortened=int((row_lengths(kept) > limit).sum()))
        return kept

    def _sequences(self, batch: UnpaddedBatch) -> Sequences:
        return Sequences.cut(batch.input_ids, [mask.count(0) for mask in batch.tokens["completion_mask"]])

    @contextmanager
    def _reference(self) -> Iterator[nn.Module]:
        model = self.accelerator.unwrap_model(self.model) if self.ref_model is None else self.ref_model
        adapter = nullcontext()
        if self.ref_model is None and isinstance(model, PeftModel):
            adapter = use_adapter(model, "ref" if "ref" in model.peft_config else None)
        with torch.no_grad(), adapter, layer_options([model], reports_router=False):
            yield model

    def _summed_logprobs(self, model: nn.Module, sequences: Sequences) -> Tensor:
        return token_logprobs(model, sequences, sequences.mask(), multiple_of=self.args.pad_to_multiple_of).sum(1)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """Go through the pairs by prompt, so that each prompt and each of its completions is computed once."""
        if self._left_to_trl or self._has_engine or not isinstance(dataset, Dataset):
            return super()._precompute_ref_logps(dataset, name, batch_size)
        order = [row for group in rows_by_prompt(dataset) for row in group]
        batch_size = self.args.precompute_ref_batch_size or PRECOMPUTED_PAIRS_AT_ONCE
        by_prompt = dataset.select(order)
        if dataset.cache_files:  # TRL keeps the result beside them; without any, its processes would not find it
            return super()._precompute_ref_logps(by_prompt, name, batch_size).select(np.argsort(order))

        def compute(share: range) -> list[list[float]]:
            starts = range(0, len(share), batch_size)
            batches = (self.data_collator([*by_prompt.select(share[at : at + batch_size])]) for at in starts)
            results = (torch.stack(self.compute_ref_log_probs(self.model, batch), 1) for batch in batches)
            return [pair for result in results for pair in result.tolist()]

        chosen, rejected = np.array(across_processes(compute, len(order)), dtype=np.float32)[np.argsort(order)].T
        return dataset.add_column("ref_chosen_logps", chosen).add_column("ref_rejected_logps", rejected)

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, ...]:
        if self._left_to_trl or self._has_engine:  # an engine's processes must take equally many passes
            return super().compute_ref_log_probs(model, inputs)
        with self._reference() as reference, evaluation_mode(reference), self.accelerator.autocast():
            function = partial(self._summed_logprobs, reference)
            sequences = self._sequences(self._unpadded(inputs))
            return in_passes(function, reference, sequences, self.args.max_tokens_per_pass).chunk(2)

    def _pair_loss(self, model: nn.Module, batch: UnpaddedBatch) -> tuple[Tensor, dict[str, Tensor]]:
        sequences = self._sequences(batch)
        if self.args.precompute_ref_log_probs:
            ref_logprobs = torch.cat([batch.columns["ref_chosen_logps"], batch.columns["ref_rejected_logps"]])
        else:  # first, because switching adapters between a forward and its backward pass corrupts gradients
            with self._reference() as reference:
                ref_logprobs = self._summed_logprobs(reference, sequences)
        per_token = token_stats(model, sequences, sequences.mask(), multiple_of=self.args.pad_to_multiple_of)
        stats = {name: values.sum(1) for name, values in per_token._asdict().items()}
        rewards = implicit_rewards(stats["logprobs"], ref_logprobs, self.beta)
        chosen_lengths, rejected_lengths = send(sequences.lengths(), rewards.device).chunk(2)
        margin = length_margin(chosen_lengths, rejected_lengths, self.args.length_regularization)
        chosen, rejected = rewards.chunk(2)
        return preference_loss(chosen, rejected, margin), stats | {"reward": rewards, "length": sequences.lengths()}

    def _metrics_of(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        chosen, rejected = by_side(rows)
        margins = chosen["reward"] - rejected["reward"]
        metrics = {
            "entropy": (chosen["entropy"] + rejected["entropy"]).sum() / (chosen["length"] + rejected["length"]).sum(),
            "mean_token_accuracy": chosen["is_top1"].sum() / chosen["length"].sum(),
            "rewards/accuracies": (margins > 0).double().mean(),
            "rewards/margins": margins.mean(),
        }
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            metrics[f"logits/{name}"] = side["mean_logit"].sum() / side["length"].sum()
            metrics[f"rewards/{name}"] = side["reward"].mean()
            metrics[f"logps/{name}"] = side["logprobs"].mean()
        return metrics

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch | UnpaddedBatch,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        if not (return_outputs or self._left_to_trl):
            return self._own_loss(self._pair_loss, model, self._unpadded(inputs))[0]
        result = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # with every logit
        if self.args.length_regularization:  # which TRL's loss lacks
            return self._pair_loss(model, self._unpadded(inputs))[0], result[1]
        return result
