"""What the SFT, reward and DPO trainers share: when our loss replaces TRL's, and how it reports."""

import copy
import logging
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from peft import PeftConfig, PeftModel
from pyarrow import compute
from torch import Tensor, nn

from trl_tldr.data.streams import counted
from trl_tldr.errors import UserError
from trl_tldr.models.compute.experts import router_coefficient, router_losses
from trl_tldr.models.compute.support import require_supported
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import has_virtual_tokens, require_positions
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.precision import widen_trained
from trl_tldr.models.weights.quantization import quantization_of
from trl_tldr.trainers.batches import Batch, count_rows, first_rows, join_batches, select_rows, without_spare_padding
from trl_tldr.trainers.common import CommonTrainer
from trl_tldr.trainers.learner import require_finite, why_layers_cannot_compile

logger = logging.getLogger(__name__)

# From a model and a batch, to the loss and to figures that have one entry for each row of tokens.
LossFunction = Callable[[nn.Module, Batch], tuple[Tensor, dict[str, Tensor]]]

MICRO_BATCH = "micro_batch"  # a batch's column: the number of the rows that TRL would average together
TOKEN_COLUMNS = ("input_ids", "prompt_ids", "completion_ids", "chosen_ids", "rejected_ids")


class PackedBatch(dict[str, Tensor]):
    """A batch of ours. Its tokens stay on the host, where the layout is made of them."""


def row_lengths(rows: Dataset) -> np.ndarray:
    """The tokens in each row, or in a pair's longer side."""
    names = [name for name in TOKEN_COLUMNS if name in rows.column_names]
    table = rows.select_columns(names).with_format("arrow")[:]
    lengths = {name: compute.list_value_length(table[name]).fill_null(0).to_numpy() for name in names}
    if "input_ids" in lengths:
        return lengths["input_ids"]
    return lengths.pop("prompt_ids", 0) + np.max([np.zeros(len(rows), int), *lengths.values()], 0)


def without_limit(args: Any) -> Any:
    """A config with which TRL tokenises rows, and cuts or drops none."""
    uncut = copy.copy(args)
    uncut.max_length = None
    return uncut


class OfflineTrainer(CommonTrainer):
    """Sits before TRL's trainer among a subclass's bases."""

    _default_collator: type
    _sides = 1  # rows of tokens for each row of the data

    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        given = {p: p.data for p in model.parameters() if p.requires_grad} if isinstance(model, PeftModel) else {}
        self._rows_in_last_step: int | None = None  # of all processes, while an epoch's short last step runs
        is_adapted = any(isinstance(argument, PeftConfig) for argument in (*args, *kwargs.values()))
        if isinstance(model, nn.Module) and not is_adapted and not quantization_of(model):
            widen_trained(model)  # before TRL can compute a reference with it
        super().__init__(model, *args, **kwargs)
        if quantization_of(self.model):  # TRL has rounded its adapter to bf16, in which small updates vanish
            for weight in (weight for weight in self.model.parameters() if weight.requires_grad):
                weight.data = given.get(weight, weight.data).to(weight.device, torch.float32)
        widen_trained(self.model)
        self.router_aux_loss_coef = 0.0
        if getattr(self, "aux_loss_enabled", False):
            self.router_aux_loss_coef = router_coefficient(self.model, self.args.router_aux_loss_coef)
        self._apply_common_details(self.model)
        if not self._left_to_trl:
            require_supported(self.model)
            held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
            for rows in (rows for rows in (self.train_dataset, *held_out) if isinstance(rows, Dataset) and len(rows)):
                require_positions(self.model, int(row_lengths(rows).max().clip(max=self.args.max_length or 2**30)))
        if self.args.max_tokens_per_pass is not None:
            self.require_own_loss("max_tokens_per_pass")

    def _options_left_to_trl(self) -> dict[str, Any]:
        """Options that our loss does not cover, each with whether it is in use."""
        obstacle = self.args.torch_compile and why_layers_cannot_compile(self.args, self.model)
        return {
            "a custom data collator": type(self.data_collator) is not self._default_collator,
            "FSDP1": self.is_fsdp_enabled and not self.accelerator.is_fsdp2,
            "tensor, context or sequence parallelism": getattr(self.accelerator, "parallelism_config", None),
            f"`torch_compile` with {obstacle}": obstacle,
            "`use_liger_kernel`": self.args.use_liger_kernel,
            "prompt tuning": has_virtual_tokens(self.model),
            "a multimodal processor": getattr(self, "_is_vlm", False),
        }

    @cached_property
    def _left_to_trl(self) -> str | None:
        reason = next((name for name, in_use in self._options_left_to_trl().items() if in_use), None)
        if reason is not None:
            logger.warning("%s uses TRL's own padded pass, because of %s.", type(self).__name__, reason)
        return reason

    @property
    def _runs_own_passes(self) -> bool:
        """A subclass's loss or step expects micro-batches on the device, as TRL gives them."""
        methods = (self.compute_loss, self.training_step)
        return not self._left_to_trl and all(method.__module__.startswith("trl_tldr.") for method in methods)

    def require_own_loss(self, field: str) -> None:
        if self._left_to_trl:
            raise UserError(f"`{field}` cannot be combined with {self._left_to_trl}. Turn one of them off.")

    def _report_rows(self, name: str, read: Any, kept: Any, shortened: int = 0) -> None:
        """TRL drops and cuts rows that exceed `max_length` without a word."""
        if len(kept) == 0:
            raise UserError(f"None of the {len(read)} {name} rows fits in `max_length` with a token to train on.")
        if shortened or len(kept) < len(read):
            dropped = len(read) - len(kept)
            logger.warning("Of %d %s rows, `max_length` drops %d and shortens %d.", len(read), name, dropped, shortened)

    def _counting_long_rows(self, name: str, stream: Any, limit: int) -> Any:
        """A stream of uncut rows, which does as `_report_rows` while it is read."""

        def find_fault(row: dict[str, Any]) -> str | None:
            sides = [len(row[side]) for side in ("chosen_ids", "rejected_ids") if side in row]
            tokens = len(row.get("prompt_ids", ())) + max(sides) if sides else len(row["input_ids"])
            return f"{name} rows over {limit} tokens" if tokens > limit else None

        return counted(stream, "`max_length` drops or shortens these", find_fault)

    def _gather_rows(self, passes: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Join figures over passes and processes, without the repeats that fill an evaluation's last batch.

        From (sides · rows,) figures to (rows, sides) on the host. This waits for the device.
        """
        device, names = self.args.device, list(passes[0])
        columns = (
            [torch.stack(part[name].float().to(device).tensor_split(self._sides), 1) for part in passes]
            for name in names
        )
        table = torch.stack([torch.cat(column) for column in columns], 2)
        if not self.model.training:
            table = self.accelerator.gather_for_metrics(table)
        elif self._rows_in_last_step is None:
            table = self.accelerator.gather(table)
        else:
            table = torch.cat(gather_object([table.cpu()]))
        return dict(zip(names, table.cpu().double().unbind(2), strict=True))

    def _record_figures(self, passes: list[dict[str, Tensor]]) -> None:
        rows = self._gather_rows(passes)
        for number in rows[MICRO_BATCH].unique():
            together = {name: values[rows[MICRO_BATCH][:, 0] == number] for name, values in rows.items()}
            routed = {"aux_loss": together["aux_loss"].mean()} if "aux_loss" in together else {}
            self._record(self._metrics_of(together) | routed, together["tokens"])

    def _metrics_of(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """TRL's metrics, from (rows, sides) figures."""
        raise NotImplementedError

    def _record(self, metrics: dict[str, Tensor], tokens: Tensor) -> None:
        mode = "train" if self.model.training else "eval"
        for name, value in metrics.items():
            self._metrics[mode][name].append(value.nan_to_num().item())  # a mean over no tokens is 0, as in TRL
        if mode == "train":
            self._total_train_tokens += int(tokens.sum())
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]

    @property
    def _regroups(self) -> bool:
        """Whether the config asks for a step to be taken as a whole, and not as micro-batches."""
        return self.args.max_tokens_per_pass is not None or getattr(self.args, "group_by_prompt", False)

    @property
    def _can_regroup(self) -> bool:
        return True

    def _sequences(self, batch: Batch) -> Sequences:
        raise NotImplementedError

    def _regrouped(self, batches: list[Batch], tokens: int) -> list[Batch]:
        """Micro-batches as passes of at most this many tokens."""
        step = join_batches(batches, self._sides)
        passes = self.learner.split(self._sequences(step), tokens, paired=self._sides == 2)
        return [without_spare_padding(select_rows(step, rows, self._sides)) for rows in passes]

    def _count_rows(self, batch: Batch) -> int:
        return count_rows(batch, self._sides)

    def _loss_weight(self, share: float) -> float:
        """What keeps the step's gradient, for a pass with this share of the rows that a process has on average."""
        return share * self.current_gradient_accumulation_steps  # `Trainer` divides by that

    def _router_share(self, batch: Batch) -> float:
        return 1.0

    def _own_loss(self, loss_of: LossFunction, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with self.accelerator.autocast(), router_losses(model) as routed:
            loss, own_figures = loss_of(model, batch)
        figures = own_figures
        for router_loss in routed:
            loss = loss + self.router_aux_loss_coef * self._router_share(batch) * router_loss
            figures = figures | {"aux_loss": router_loss.expand(len(batch["input_ids"]))}
        figures = {name: values.detach() for name, values in figures.items()}
        figures["tokens"] = batch["attention_mask"].sum(1)
        numbers = batch.get(MICRO_BATCH, torch.zeros(self._count_rows(batch)))
        figures[MICRO_BATCH] = numbers.repeat(self._sides)
        if "loss_weight" not in batch:
            self._record_figures([figures])
            return loss, own_figures
        self._step_figures.append(figures)  # processes meet once a step, because their numbers of passes differ
        return loss * batch["loss_weight"], own_figures

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device) -> Any:
        """In an epoch's last step, take out the repeated rows with which accelerate gives all processes as many."""
        batches, self._rows_in_last_step = list(islice(epoch_iterator, num_batches)), None
        size, processes = self._train_batch_size, self.args.world_size
        left_over = self._rows_left_over() if batches and self.accelerator.gradient_state.end_of_dataloader else 0
        can_weigh = not self._left_to_trl and self.compute_loss.__module__.startswith("trl_tldr.")  # not a subclass's
        if left_over and not can_weigh and processes > 1:
            logger.warning("%d rows repeat, to fill the epoch's last batch.", size * processes - left_over)
        elif left_over and can_weigh and (processes > 1 or self.args.global_batch_size):
            self._rows_in_last_step = (len(batches) - 1) * size * processes + left_over
            self._spare_row = first_rows(batches[-1], 1, self._sides)
            own_rows = max(left_over - size * self.args.process_index, 0)
            batches[-1] = first_rows(batches[-1], own_rows, self._sides)
        return super().get_batch_samples(iter(batches), num_batches, device)

    def _rows_left_over(self) -> int:
        """Those that do not fill a last micro-batch on every process."""
        dealing = self.args.accelerator_config
        is_dealt_in_turn = dealing.even_batches and not (dealing.split_batches or dealing.dispatch_batches)
        if self.args.dataloader_drop_last or not is_dealt_in_turn or not hasattr(self.train_dataset, "__len__"):
            return 0
        return len(self.train_dataset) % (self._train_batch_size * self.args.world_size)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if self._left_to_trl or not (self._runs_own_passes or self._regroups or self._rows_in_last_step):
            with self._speed.phase("update"):
                return require_finite(super().training_step(model, inputs, num_items_in_batch), self.state.global_step)
        if not (batches := self._whole_step({name: values.cpu() for name, values in inputs.items()})):
            return torch.zeros((), device=self.args.device)
        spare = self._spare_row if self._rows_in_last_step else first_rows(batches[-1], 1, self._sides)
        batches = [batch for batch in batches if self._count_rows(batch)]
        run_pass = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)

        def take_step(tokens: int) -> tuple[list[Batch], Tensor]:
            self._step_figures: list[dict[str, Tensor]] = []
            passes, loss = self._weighted_passes(batches, tokens), torch.zeros((), device=self.args.device)
            for batch in self.learner.each_pass(model, passes, partial(self._idle, model, spare)):
                loss += run_pass(PackedBatch(batch) if self._runs_own_passes else batch)
            return passes, loss

        model.train()
        with self._speed.phase("update"):
            sequences = sum(map(self._sequences, batches or [spare]), Sequences([], []))
            undivided = 0 if self._divides_freely else max(batch["input_ids"].numel() for batch in batches or [spare])
            passes, loss = self.learner.compute_gradient(
                model, sequences, take_step, undivided, 0 if self._can_regroup else undivided
            )
            self._record_step(passes, self._step_figures)
            return require_finite(loss, self.state.global_step)

    @property
    def _divides_freely(self) -> bool:
        """The plain pass keeps to micro-batches, in which dropout draws what it does in TRL."""
        return self._regroups or (self._can_regroup and self.learner.packs)

    def _weighted_passes(self, batches: list[Batch], tokens: int) -> list[Batch]:
        """TRL weighs every micro-batch alike, a short one too. A step taken as a whole weighs every row alike."""
        as_whole, count = self._regroups or self._rows_in_last_step, self._count_rows
        divides = self._divides_freely or (self._can_regroup and any(b["input_ids"].numel() > tokens for b in batches))
        numbered = [b | {MICRO_BATCH: torch.full((count(b),), 0 if as_whole else n)} for n, b in enumerate(batches)]
        passes = []
        for size, alike in groupby(numbered, lambda batch: 0 if as_whole else count(batch)):
            parts, rows = list(alike), size * len(batches) or sum(map(count, batches))
            if self._rows_in_last_step is not None:
                rows = self._rows_in_last_step / self.args.world_size
            parts = self._regrouped(parts, tokens) if divides else parts
            passes += [part | {"loss_weight": torch.tensor(self._loss_weight(count(part) / rows))} for part in parts]
        return passes

    def _record_step(self, passes: list[Batch], figures: list[dict[str, Tensor]]) -> None:
        self._record_figures(figures)

    def _prepare_inputs(self, inputs: Any) -> Any:
        if not isinstance(inputs, PackedBatch):
            return super()._prepare_inputs(inputs)
        device = self.args.device
        return PackedBatch(
            {name: send(part, device) if part.is_floating_point() else part for name, part in inputs.items()}
        )

    def _idle(self, model: nn.Module, spare: Batch) -> Tensor:
        loss = self.compute_loss(model, self._prepare_inputs(spare | {"loss_weight": torch.tensor(0.0)}))
        self._step_figures[-1] = {name: values[:0] for name, values in self._step_figures[-1].items()}
        return loss
