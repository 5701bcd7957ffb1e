"""Supervised fine-tuning."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import trl
from datasets import Dataset
from torch import Tensor, nn
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.for_trl import COMPLETION, as_trl_reads, keeping_text
from trl_tldr.data.chat.layouts import REPLY, prompt_of
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.schemas import LABEL, require_desirable
from trl_tldr.data.streams import column_names
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import token_stats
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import overriding
from trl_tldr.models.sequences import Sequences, Tokens, pad_right
from trl_tldr.trainers.batches import IGNORED, UnpaddedBatch
from trl_tldr.trainers.common import as_config
from trl_tldr.trainers.config import CommonConfig, option
from trl_tldr.trainers.offline import OfflineTrainer, without_limit

OPENING_TOKENS = 2


@dataclass
class SFTConfig(CommonConfig, trl.SFTConfig):
    """TRL's `SFTConfig`, with the paper's details as further fields. `SFTConfig.paper()` turns them on."""

    disable_dropout: bool = option(False, "Turn off every dropout in the model.")
    loss_average: Literal["token", "sequence"] = option(
        "token", "What weighs the same in the loss: every token, as in TRL, or every sequence, as in the paper."
    )
    opening_weight: float = option(
        1.0, f"Weight in the loss of each row's first {OPENING_TOKENS} labels, which often decide a response's form."
    )
    max_tokens_per_pass: int | None = option(
        None, "Most tokens in one forward pass. By default, the device and its free memory decide."
    )

    PAPER: ClassVar[dict[str, Any]] = CommonConfig.PAPER | {
        "global_batch_size": 128,
        "max_length": 562,
        "completion_only_loss": False,
        "loss_average": "sequence",
    }

    def __post_init__(self) -> None:
        self.require_positive("max_tokens_per_pass", "opening_weight")
        super().__post_init__()


class SFTTrainer(OfflineTrainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, applying the LM head only where the loss reads it.

    ```python
    dataset, _ = load_completions(DataConfig(completions="posts.jsonl"), tokenizer, "train")
    SFTTrainer("EleutherAI/pythia-160m", SFTConfig.paper(output_dir="sft"), train_dataset=dataset).train()
    ```

    It takes TRL's arguments and datasets, and also rows of `prompt_ids` and `completion_ids`.
    """

    _default_collator = DataCollatorForLanguageModeling

    def __init__(self, model: Any, args: Any = None, *others: Any, **named: Any) -> None:
        args = as_config(SFTConfig, args, model, "SFT")
        self._masks_turns = args.assistant_only_loss
        has_ids = "prompt_ids" in (getattr(named.get("train_dataset"), "column_names", None) or ())
        with overriding(args, assistant_only_loss=self._masks_turns and not has_ids):  # TRL would want messages
            super().__init__(model, args, *others, **named)
        if self.args.loss_average == "sequence":
            self.require_own_loss("loss_average")
        if self.args.opening_weight != 1:
            self.require_own_loss("opening_weight")
        if self._regroups and not self._can_regroup:
            raise UserError(
                f"{type(self.model).__name__} averages its loss in each micro-batch, so regrouping would change the "
                "result. Leave `max_tokens_per_pass` unset."
            )

    def _options_left_to_trl(self) -> dict[str, Any]:
        return super()._options_left_to_trl() | {
            "packing": self.args.packing or self.args.eval_packing or self.padding_free,
            "`loss_type`": self.args.loss_type not in ("nll", "chunked_nll"),
            "`label_smoothing_factor`": self.args.label_smoothing_factor,
            "`compute_loss_func`": callable(self.compute_loss_func),
        }

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        if formatting_func is None and LABEL in column_names(dataset):
            dataset = dataset.filter(_is_desirable)
        if formatting_func is None and (read := as_trl_reads(dataset, COMPLETION)) is not dataset:
            dataset, has_prompts = read, "completion" in next(iter(read))
            self.completion_only_loss = has_prompts and args.completion_only_loss is not False
        if formatting_func is None:
            self._note_chats(dataset_name, dataset)
        if {"prompt_ids", "completion_ids"} <= (columns := set(column_names(dataset))):
            template = ChatEncoder(processing_class, imitates=True) if self._masks_turns else None
            join = partial(join_tokens, template)
            dataset = dataset.map(join, remove_columns=column_names(dataset))
            by_default = "messages" not in columns or "completion" in columns  # as in TRL
            self.completion_only_loss = self._masks_turns or (by_default and args.completion_only_loss is not False)
        prepare, processing_class = super()._prepare_dataset, keeping_text(processing_class, imitates=True)
        if packing or args.max_length is None:
            return prepare(dataset, processing_class, args, packing, formatting_func, dataset_name)
        # Tokenise first and cut afterwards, to see what the cut does.
        uncut_args = without_limit(args)
        uncut_args.shuffle_dataset = False
        uncut = prepare(dataset, processing_class, uncut_args, False, formatting_func, dataset_name)
        if not isinstance(uncut, Dataset):
            uncut = self._counting_long_rows(dataset_name, uncut, args.max_length)
            return prepare(uncut, processing_class, args, False, None, dataset_name)
        kept = prepare(uncut, processing_class, args, False, None, dataset_name)
        too_long = sum(len(ids) > args.max_length for ids in uncut["input_ids"])
        dropped = len(uncut) - len(kept)
        self._report_rows(dataset_name, uncut, kept, shortened=max(too_long - dropped, 0))
        return kept

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Tensor]], device: torch.device) -> Any:
        tokens = super()._get_num_items_in_batch(batch_samples, device)
        if tokens is None or self.args.loss_average == "token":
            return tokens
        rows = torch.tensor(sum(len(batch["labels"]) for batch in batch_samples), device=device)
        return self.accelerator.reduce(rows, "sum") if self.args.average_tokens_across_devices else rows

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not isinstance(inputs, UnpaddedBatch):
            wants_logits = return_outputs and not inputs.get("_prediction_loss_only")  # TRL 1.12 always asks for them
            if wants_logits or self._left_to_trl or "attention_mask" not in inputs:
                return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

        loss, _ = self._own_loss(partial(self._token_loss, num_items_in_batch), model, self._unpadded(inputs))
        return (loss, {}) if return_outputs else loss

    def _token_loss(
        self, num_items_in_batch: Any, model: nn.Module, batch: UnpaddedBatch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        sequences = self._sequences(batch)
        rows = zip(batch.tokens["labels"], sequences.prompts, strict=True)
        labels = pad_right([row[len(prompt) :] for row, prompt in rows], fill=IGNORED)
        mask = labels != IGNORED
        stats = token_stats(model, sequences, mask, multiple_of=self.args.pad_to_multiple_of, labels=labels)
        losses, counts = -stats.logprobs.sum(1), send(mask.sum(1), stats.logprobs.device)
        if self.args.opening_weight != 1:
            losses = losses - (self.args.opening_weight - 1) * stats.logprobs[:, :OPENING_TOKENS].sum(1)
        items = counts.sum().clamp(min=1)
        if self.args.loss_average == "sequence":
            losses, items = losses / counts.clamp(min=1), torch.tensor(len(losses))
        if num_items_in_batch is not None:
            items = torch.as_tensor(num_items_in_batch).clamp(min=1)
        loss = losses.sum() / items
        if self.args.average_tokens_across_devices and num_items_in_batch is not None:
            loss = loss * self.accelerator.num_processes  # the items of all processes were counted, and DDP averages

        return loss, {"entropy": stats.entropy.sum(1), "mean_token_accuracy": stats.is_top1.sum(1), "counts": counts}

    def _metrics_of(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: rows[name].sum() / rows["counts"].sum() for name in ("entropy", "mean_token_accuracy")}

    @property
    def _can_regroup(self) -> bool:
        return self.model_accepts_loss_kwargs  # else each micro-batch is divided by its own count of tokens

    def _loss_weight(self, share: float) -> float:
        is_divided_by_whole_step = self.model_accepts_loss_kwargs
        return 1.0 if is_divided_by_whole_step else super()._loss_weight(share)

    def _router_share(self, batch: UnpaddedBatch) -> float:
        if not (self.model_accepts_loss_kwargs and self.model.training):
            return 1.0
        return len(batch) / (self._train_batch_size * self.current_gradient_accumulation_steps)

    def _sequences(self, batch: UnpaddedBatch) -> Sequences:
        """Everything before a row's first label is its prompt."""
        return Sequences.cut(batch.input_ids, map(_first_label, batch.tokens["labels"]))


def _is_desirable(row: dict[str, Any]) -> bool:
    """A filter that drops nothing, so that a stream is checked as it is read."""
    try:
        require_desirable(row)
    except UserError as error:
        raise UserError(f"In the dataset, {error}") from None
    return True


def join_tokens(template: ChatEncoder | None, row: dict[str, Any]) -> dict[str, list[int]]:
    """With a `template`, the loss covers all the assistant's turns, and no tool's output within the completion."""
    prompt, completion = row["prompt_ids"], row["completion_ids"]
    if template is None:
        return {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}
    if not isinstance(chat := prompt_of(row), Chat):
        raise UserError("`assistant_only_loss` needs conversations. For plain text, use `completion_only_loss`.")
    reply = Chat.unpack(row[REPLY]) if row.get(REPLY) else row.get("completion") or ""
    mask = template.response_mask(chat, reply, prompt + completion)
    return {"input_ids": prompt + completion, "completion_mask": mask}


def _first_label(labels: Tokens) -> int:
    """Its index, or the row's length. Nothing predicts a row's first token."""
    return next((at for at in range(1, len(labels)) if labels[at] != IGNORED), len(labels))
