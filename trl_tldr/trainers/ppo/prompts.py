"""From dataset rows to prompts without padding."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from datasets import Dataset
from torch import Tensor
from torch.utils.data import IterableDataset

from trl_tldr.data.prompts import ID_COLUMNS, TEXT_COLUMNS, PromptEncoder, given_ids
from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Tokens, pad_right, unpad
from trl_tldr.rollouts.episode import COLLATED, Example


class PromptCollator:
    """Pads the prompts of a batch. Ids that a row brings may be padded already, on either side."""

    def __init__(self, tokenizer: Any) -> None:
        self._encode = PromptEncoder(tokenizer, as_trl=True)
        self._pad_token_id = tokenizer.pad_token_id
        self._starts_with_pad = self._encode.encode("a")[:1] == [tokenizer.pad_token_id]  # which is its BOS too

    def __call__(self, rows: list[Example]) -> dict[str, Tensor]:
        prompts = [self._prompt(row) for row in rows]
        return {"input_ids": pad_right(prompts), "attention_mask": pad_right([[1] * len(ids) for ids in prompts])}

    def _prompt(self, row: Example) -> Tokens:
        ids = given_ids(row)
        if ids is None:
            return self._encode(row)
        if "attention_mask" in row:
            return tuple(token for token, keep in zip(ids, row["attention_mask"], strict=True) if keep)
        # Only the ends are padding: a pad token that is also EOS can close a turn of a chat.
        text = [at for at, token in enumerate(ids) if token != self._pad_token_id]
        if not text:
            return ids[:1]
        start = max(text[0] - 1, 0) if self._starts_with_pad else text[0]
        return ids[start : text[-1] + 1]


def without_ids(rows: list[Example]) -> dict[str, Tensor]:
    """As a collator, where an environment makes the prompts."""
    return {"input_ids": pad_right([()] * len(rows), 1), "attention_mask": pad_right([()] * len(rows), 1)}


def first_row(dataset: Any) -> Example:
    [first] = _first_rows(dataset)
    return as_row(first)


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
    if isinstance(given, str) or len(given) == 0 or isinstance(given[0], Mapping):
        return {"prompt": given}
    return {"input_ids": given}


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


def has_fixed_rows(dataset: Any) -> bool:
    """Whether reading it now shows every row that training will see."""
    return dataset.format["type"] != "custom" if isinstance(dataset, Dataset) else isinstance(dataset, list | tuple)


def require_prompts(dataset: Any, name: str, collate: Callable[[list[Example]], Any]) -> None:
    if dataset is None:
        raise UserError(f"`{name}` is required.")
    if isinstance(dataset, Iterator):
        raise UserError(f"`{name}` can be read only once. Use `IterableDataset.from_generator`, or a list.")
    if isinstance(dataset, Mapping):
        raise UserError(f"`{name}` holds {', '.join(map(str, dataset))}, not rows. Pass one split of it.")
    first = _first_rows(dataset)
    if not first:
        raise UserError(f"`{name}` has no rows.")
    KeepingRows(collate)(first)

    is_plain_table = isinstance(dataset, Dataset) and dataset.format["type"] is None
    if not (is_plain_table and isinstance(collate, PromptCollator)):
        return
    if {*TEXT_COLUMNS, *ID_COLUMNS}.intersection(dataset.column_names) == {"prompt"}:
        for number, prompt in enumerate(dataset["prompt"]):
            if not prompt:
                raise UserError(f"A prompt is empty, in row {number} of `{name}`. Filter such rows out.")


def _first_rows(dataset: Any) -> list[Any]:
    """One, or none of an empty dataset."""
    if is_streamed(dataset):
        return list(islice(dataset, 1))
    return [dataset[0]] if len(dataset) else []
