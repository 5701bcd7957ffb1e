"""What the SFT, reward and DPO trainers share: when our loss replaces TRL's, and how it reports."""

import logging
from functools import cached_property
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.inspection import has_virtual_tokens
from trl_tldr.models.layout import DEFAULT_TOKENS_PER_PASS
from trl_tldr.trainers.common import CommonTrainer

logger = logging.getLogger(__name__)

Batch = dict[str, Tensor]


class OfflineTrainer(CommonTrainer):
    """Sits before TRL's trainer among a subclass's bases."""

    _default_collator: type

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._apply_common_details(self.model)
        if self.args.max_tokens_per_pass is not None:
            self._require_own_loss("max_tokens_per_pass")

    def _options_left_to_trl(self) -> dict[str, Any]:
        """Options that our loss does not cover, each with whether it is in use."""
        return {
            "a custom data collator": type(self.data_collator) is not self._default_collator,
            "DeepSpeed or FSDP": self.is_deepspeed_enabled or self.is_fsdp_enabled,
            "tensor, context or sequence parallelism": getattr(self.accelerator, "parallelism_config", None),
            "`torch_compile`": self.args.torch_compile,
            "`use_liger_kernel`": self.args.use_liger_kernel,
            "prompt tuning": has_virtual_tokens(self.model),
            "a multimodal processor": getattr(self, "_is_vlm", False),
            "a router's auxiliary loss": getattr(self, "aux_loss_enabled", False),
        }

    @cached_property
    def _left_to_trl(self) -> str | None:
        reason = next((name for name, in_use in self._options_left_to_trl().items() if in_use), None)
        if reason is not None:
            logger.warning("%s uses TRL's own padded pass, because of %s.", type(self).__name__, reason)
        return reason

    def _require_own_loss(self, field: str) -> None:
        if self._left_to_trl:
            raise UserError(f"`{field}` cannot be combined with {self._left_to_trl}. Turn one of them off.")

    def _report_rows(self, name: str, read: Any, kept: Any, shortened: int = 0) -> None:
        """TRL drops and cuts rows that exceed `max_length` without a word."""
        if not isinstance(read, Dataset):
            logger.warning("The %s data is streamed, so rows that `max_length` cuts or drops cannot be counted.", name)
            return
        if len(kept) == 0:
            raise UserError(f"None of the {len(read)} {name} rows fits in `max_length` with a token to train on.")
        if shortened or len(kept) < len(read):
            dropped = len(read) - len(kept)
            logger.warning("Of %d %s rows, `max_length` drops %d and shortens %d.", len(read), name, dropped, shortened)

    def _gather_rows(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """Join (examples,) figures over the processes, without the repeats that fill an evaluation's last batch."""
        gather = self.accelerator.gather if self.model.training else self.accelerator.gather_for_metrics
        table = gather(torch.stack([column.detach().float().to(self.args.device) for column in columns.values()], 1))
        return dict(zip(columns, table.cpu().double().T, strict=True))

    def _record(self, metrics: dict[str, Tensor], tokens: Tensor) -> None:
        mode = "train" if self.model.training else "eval"
        for name, value in metrics.items():
            self._metrics[mode][name].append(value.nan_to_num().item())  # a mean over no tokens is 0, as in TRL
        if mode == "train":
            self._total_train_tokens += int(tokens.sum())
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]

    @property
    def _tokens_per_pass(self) -> int:
        return self.args.max_tokens_per_pass or DEFAULT_TOKENS_PER_PASS

    @property
    def _regroups(self) -> bool:
        return self.args.max_tokens_per_pass is not None

    def _regrouped(self, model: nn.Module, batches: list[Batch]) -> list[Batch]:
        """A step's micro-batches as passes, each with the `loss_weight` that keeps the step's gradient."""
        raise NotImplementedError

    def _record_figures(self, passes: list[dict[str, Tensor]]) -> None:
        """Log TRL's metrics, from figures with one entry for each row of these passes."""
        raise NotImplementedError

    def _finish_pass(self, loss: Tensor, figures: dict[str, Tensor], batch: Batch) -> Tensor:
        figures = {name: values.detach() for name, values in figures.items()}
        figures["tokens"] = batch["attention_mask"].sum(1)
        if "loss_weight" not in batch:
            self._record_figures([figures])
            return loss
        self._step_figures.append(figures)  # processes meet once a step, because their numbers of passes differ
        return loss * batch["loss_weight"]

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if not self._regroups or self._left_to_trl:
            return self._require_finite(super().training_step(model, inputs, num_items_in_batch))
        loss = torch.zeros((), device=self.args.device)
        if batches := self._whole_step(inputs):
            model.train()
            self._step_figures: list[dict[str, Tensor]] = []
            for batch in self._syncing_on_last(model, self._regrouped(model, batches)):
                loss += super().training_step(model, batch, num_items_in_batch)
            self._record_figures(self._step_figures)
            self._require_finite(loss)
        return loss
