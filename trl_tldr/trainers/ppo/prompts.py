"""From dataset rows to prompts without padding."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from datasets import Dataset
from torch import Tensor, as_tensor
from torch.utils.data import IterableDataset

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Tokens, pad_right, unpad
from trl_tldr.rewards.inputs import COLLATED
from trl_tldr.rollouts.episode import Example

WRITTEN = ("prompt", "messages")
TOKENISED = ("input_ids", "prompt_ids")


@dataclass
class PromptCollator:
    """Reads `input_ids` or `prompt_ids`, padded on either side or not at all; else text or messages in `prompt`."""

    pad_token_id: int | None
    bos_pads: bool  # the tokenizer starts every text with its pad token, so one of them is not padding
    tokenizer: Any = None

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> "PromptCollator":
        return cls(tokenizer.pad_token_id, tokenizer("a")["input_ids"][:1] == [tokenizer.pad_token_id], tokenizer)

    def __call__(self, rows: list[Example]) -> dict[str, Tensor]:
        prompts = [self._tokens(row) for row in rows]
        return {"input_ids": pad_right(prompts), "attention_mask": pad_right([[1] * len(ids) for ids in prompts])}

    def _tokens(self, row: Example) -> list[int]:
        ids = row.get("input_ids", row.get("prompt_ids"))
        if ids is None:
            return self._tokenized(row)
        ids = as_tensor(ids).tolist()
        if "attention_mask" in row:
            return [token for token, keep in zip(ids, row["attention_mask"], strict=True) if keep]
        # Only the ends are padding: a pad token that is also EOS can close a turn of a chat.
        text = [at for at, token in enumerate(ids) if token != self.pad_token_id]
        return ids[max(text[0] - self.bos_pads, 0) : text[-1] + 1] if text else ids[:1]

    def _tokenized(self, row: Example) -> list[int]:
        prompt = prompt_of(row)
        if self.tokenizer is None or (prompt is None and row.keys().isdisjoint(WRITTEN)):
            raise UserError(
                "PPO reads prompts from `input_ids`, `prompt_ids`, `prompt` or `messages`, but the columns are "
                f"{', '.join(row)}. Rename one."
            )
        if not prompt:
            raise UserError(f"A prompt is empty, in the row {row!r:.200}. Filter such rows out.")
        return self._template.prompt(prompt) if isinstance(prompt, Chat) else self.tokenizer(prompt)["input_ids"]

    @cached_property
    def _template(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer)


def holds_chats(dataset: Any) -> bool:
    return isinstance(prompt_of(as_row(next(iter(dataset)) if is_streamed(dataset) else dataset[0])), Chat)


@dataclass
class Rows:
    """Carries a batch's rows to the reward functions. accelerate would look into a plain list for tensors."""

    rows: list[Example]


@dataclass
class KeepingRows:
    collate: Callable[[list[Example]], Any]

    def __call__(self, given: list[Any]) -> dict[str, Any]:
        rows = [as_row(row) for row in given]
        return {**self.collate(rows), "rows": Rows(rows)}


def as_row(given: Any) -> Example:
    """A dataset may be a plain list of prompts."""
    if isinstance(given, Mapping):
        return given
    return {
        "prompt" if isinstance(given, str) or not len(given) or isinstance(given[0], Mapping) else "input_ids": given
    }


def prompts_of(batch: dict[str, Tensor], pad_token_id: int | None) -> list[Tokens]:
    """A collated batch's prompts. A collator that gives no mask leaves only the pad token to go by."""
    ids = batch["input_ids"]
    return unpad(ids, batch.get("attention_mask", ids.ne(-1 if pad_token_id is None else pad_token_id)))


def examples_of(batches: list[dict[str, Any]], pad_token_id: int | None) -> list[Example]:
    """The rows of collated batches, each with the prompt that the collator made of it."""
    examples: list[Example] = []
    for batch in batches:
        prompts = prompts_of(batch, pad_token_id)
        rows = batch["rows"].rows if "rows" in batch else [{}] * len(prompts)
        examples += [{**row, COLLATED: prompt} for row, prompt in zip(rows, prompts, strict=True)]
    return examples


def is_streamed(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")


def require_prompts(dataset: Any, name: str, collate: Callable[[list[Example]], Any]) -> None:
    if dataset is None:
        raise UserError(f"`{name}` is required.")
    if isinstance(dataset, Iterator):
        raise UserError(f"`{name}` can be read only once. Use `IterableDataset.from_generator`, or a list.")
    if isinstance(dataset, Mapping):
        raise UserError(f"`{name}` holds {', '.join(map(str, dataset))}, not rows. Pass one split of it.")
    if not (first := list(islice(dataset, 1)) if is_streamed(dataset) else [dataset[0]] if len(dataset) else []):
        raise UserError(f"`{name}` has no rows.")
    KeepingRows(collate)(first)
    if isinstance(dataset, Dataset) and isinstance(collate, PromptCollator) and dataset.format["type"] is None:
        is_written = {*WRITTEN, *TOKENISED}.intersection(dataset.column_names) == {"prompt"}
        for number in (at for at, prompt in enumerate(dataset["prompt"] if is_written else ()) if not prompt):
            raise UserError(f"A prompt is empty, in row {number} of `{name}`. Filter such rows out.")
