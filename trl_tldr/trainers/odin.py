"""ODIN's loss. Its correlations span a whole step, which may be many passes on many processes.

A pass without gradients therefore comes first, and gives the slope of the correlation term at each row's two rewards.
The training passes follow those slopes, so the gradient is that of one large batch at the memory of a small one.
"""

import logging
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from trl_tldr.data.tokens import common_prefix
from trl_tldr.errors import UserError
from trl_tldr.objectives.length import odin_length_loss, pearson
from trl_tldr.trainers.batches import UnpaddedBatch

logger = logging.getLogger(__name__)

LEAST_PAIRS = 8
PROMPT_LENGTH = "prompt_length"


def require_fit_for_odin(args: Any, rows: int | None) -> None:
    pairs = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    if (pairs := min(pairs, rows or pairs)) < LEAST_PAIRS:
        raise UserError(
            f"`odin` takes correlations over a step, and {pairs} pairs are too few for that. A step needs at least "
            f"{LEAST_PAIRS}: raise `global_batch_size`."
        )
    if not args.disable_dropout:
        raise UserError("`odin` reads each step twice and must see the same rewards, so it needs `disable_dropout`.")


def prompt_length(row: dict[str, Any], tokenizer: Any) -> dict[str, int]:
    """A new column, for a dataset that has its prompts apart."""
    prompt = row.get("prompt_ids", row.get("prompt"))
    if isinstance(prompt, str):
        prompt = tokenizer(prompt).input_ids
    elif prompt and isinstance(prompt[0], dict):
        prompt = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
    return {} if prompt is None else {PROMPT_LENGTH: len(prompt)}


def with_prompt_lengths(collate: Any, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Where the data does not tell, the prompt is what a pair's two rows start with."""
    shared = [len(common_prefix(row["chosen_ids"], row["rejected_ids"])) for row in rows]
    lengths = [min(most, row.get(PROMPT_LENGTH, most)) for row, most in zip(rows, shared, strict=True)]
    return collate(rows) | {PROMPT_LENGTH: torch.tensor(lengths)}


def answer_lengths(batch: UnpaddedBatch) -> Tensor:
    return batch.lengths() - batch.columns[PROMPT_LENGTH].cpu().repeat(2)


def slopes_over_step(passes: list[Tensor], process: int) -> tuple[list[dict[str, Tensor]], dict[str, Tensor]]:
    """From each pass's (rows, 3) quality rewards, length rewards and lengths: what its batch needs, and metrics."""
    shares = gather_object([[rows.float().cpu() for rows in passes]])
    step = torch.cat([rows for share in shares for rows in share]).requires_grad_()
    if len(step) < 2 * LEAST_PAIRS:
        logger.warning(
            "The epoch's last step has %d pairs, too few for ODIN's correlations. It skips them.", len(step) // 2
        )
        return [{} for _ in passes], {}
    quality, length_reward, lengths = step.T
    loss = odin_length_loss(quality, length_reward, lengths)
    slopes = torch.autograd.grad(loss, step)[0][:, :2] * len(step)  # a pass takes its mean
    ours = slopes.split([sum(map(len, share)) for share in shares])[process].split([*map(len, passes)])
    metrics = {
        "odin/quality_correlation": pearson(quality, lengths),
        "odin/length_correlation": pearson(length_reward, lengths),
    }
    return [{"odin_slopes": part, "odin_loss": loss.detach()} for part in ours], metrics


def correlation_term(quality: Tensor, length_reward: Tensor, batch: UnpaddedBatch) -> Tensor:
    """Has the value of the whole step's term, and this pass's part of its gradient."""
    if "odin_slopes" not in batch.columns:
        return quality.new_zeros(())
    along = (torch.stack([quality, length_reward], 1) * batch.columns["odin_slopes"]).sum(1).mean()
    return batch.columns["odin_loss"] + along - along.detach()
