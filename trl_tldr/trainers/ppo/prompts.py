"""From dataset rows to prompts without padding."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, as_tensor

from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Tokens, pad_right, unpad

Row = dict[str, Any]


@dataclass
class PromptCollator:
    """Reads `input_ids` or `prompt_ids`, padded on either side or not at all. Other columns are left alone."""

    pad_token_id: int | None
    bos_pads: bool  # the tokenizer starts every text with its pad token, so one of them is not padding

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> "PromptCollator":
        return cls(tokenizer.pad_token_id, tokenizer("a")["input_ids"][:1] == [tokenizer.pad_token_id])

    def __call__(self, rows: list[Row]) -> dict[str, Tensor]:
        prompts = [self._tokens(row) for row in rows]
        return {"input_ids": pad_right(prompts), "attention_mask": pad_right([[1] * len(ids) for ids in prompts])}

    def _tokens(self, row: Row) -> list[int]:
        ids = row.get("input_ids", row.get("prompt_ids"))
        if ids is None:
            raise UserError(
                f"PPO reads tokenised prompts from `input_ids` or `prompt_ids`, but the columns are {', '.join(row)}."
            )
        ids = as_tensor(ids).tolist()
        if "attention_mask" in row:
            return [token for token, keep in zip(ids, row["attention_mask"], strict=True) if keep]
        # Only the ends are padding: a pad token that is also EOS can close a turn of a chat.
        text = [at for at, token in enumerate(ids) if token != self.pad_token_id]
        return ids[max(text[0] - self.bos_pads, 0) : text[-1] + 1] if text else ids[:1]


def prompts_of(batch: dict[str, Tensor], pad_token_id: int | None) -> list[Tokens]:
    """A collated batch's prompts. A collator that gives no mask leaves only the pad token to go by."""
    ids = batch["input_ids"]
    return unpad(ids, batch.get("attention_mask", ids.ne(-1 if pad_token_id is None else pad_token_id)))


def read_prompts(dataset: Any, rows: range, collate: Callable[[list[Row]], Any], pad: int | None) -> list[Tokens]:
    return [prompt for row in rows for prompt in prompts_of(collate([dataset[row]]), pad)]


def require_prompts(dataset: Any, name: str, collate: Callable[[list[Row]], Any]) -> None:
    if dataset is None:
        raise UserError(f"`{name}` is required.")
    if not hasattr(dataset, "__len__"):
        raise UserError(f"`{name}` is streamed, but PPO reshuffles its prompts. Use `Dataset.from_list(list(...))`.")
    if len(dataset) == 0:
        raise UserError(f"`{name}` has no rows.")
    collate([dataset[0]])
