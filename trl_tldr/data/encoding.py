"""From examples to rows of text and token ids, with every cut and drop counted."""

from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from trl_tldr.data.config import DataConfig
from trl_tldr.data.report import DataReport
from trl_tldr.data.schemas import Example
from trl_tldr.data.templates import Draft
from trl_tldr.data.tokens import TextEncoder
from trl_tldr.data.truncation import Prompt, fit_prompts
from trl_tldr.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# More than the posts in the paper's comparisons. Without a bound, the growing heap slows the tokenizer down.
REMEMBERED_PROMPTS = 20_000


def text_encoder(config: DataConfig, tokenizer: "PreTrainedTokenizerBase") -> TextEncoder:
    encoder = TextEncoder(tokenizer)
    if special := encoder.find_special(config.template or ""):
        raise UserError(
            f"`template` holds the special token {special}, but prompts are tokenised as plain text. Remove it; "
            "for a chat format, pass a conversational dataset directly to the trainers."
        )
    return encoder


class RowEncoder:
    """Encodes the examples of one split, batch by batch, and counts them in `report`.

    Args:
        roles: The names of an example's completions.
        limit_name: The field of `config` that limits their length.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: "PreTrainedTokenizerBase",
        roles: Sequence[str],
        limit_name: str,
        report: DataReport,
    ) -> None:
        if config.append_eos and tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no EOS token. Use one that has, or set `append_eos: false`.")
        self._config, self._roles, self._limit_name, self._report = config, roles, limit_name, report
        self._encoder = text_encoder(config, tokenizer)
        self._eos_ids = [tokenizer.eos_token_id] if config.append_eos else []
        self._prompts: dict[Draft, Prompt | None] = {}

    def encode(self, examples: list[Example]) -> list[dict[str, Any]]:
        self._report.read += len(examples)
        self._attach_prompts([example for example in examples if not example.drop_reason])
        usable = [(e, prompt) for e in examples if not e.drop_reason and (prompt := self._prompts[e.draft])]
        rows = [{"prompt": prompt.text, "prompt_ids": prompt.ids, **example.labels} for example, prompt in usable]
        for index, role in enumerate(self._roles):
            texts = [self._spaced(prompt.text, example.completions[index]) for example, prompt in usable]
            encoded = self._encoder.continuations([prompt.text for _, prompt in usable], texts)
            for row, text, ids in zip(rows, texts, encoded, strict=True):
                row |= {role: text, f"{role}_ids": ids + self._eos_ids}
        kept = [row for (example, prompt), row in zip(usable, rows, strict=True) if self._admit(example, prompt, row)]
        _tally(self._report.dropped, (example.drop_reason for example in examples if example.drop_reason))
        return kept

    def _attach_prompts(self, examples: list[Example]) -> None:
        if len(self._prompts) > REMEMBERED_PROMPTS:
            self._prompts.clear()
        new = list(dict.fromkeys(example.draft for example in examples if example.draft not in self._prompts))
        for draft, prompt in zip(new, fit_prompts(new, self._config, self._encoder), strict=True):
            self._prompts[draft] = prompt and prompt._replace(ids=array("i", prompt.ids))  # a ninth of a list's size
        for example in examples:
            if self._prompts[example.draft] is None:
                example.drop_reason = "prompt over max_query_length"

    def _spaced(self, prompt: str, completion: str) -> str:
        touching = prompt[-1:].strip() and completion[:1].strip()
        return " " + completion if self._config.leading_space and touching else completion

    def _admit(self, example: Example, prompt: Prompt, row: dict[str, Any]) -> bool:
        limit = getattr(self._config, self._limit_name)
        lengths = [len(row[f"{role}_ids"]) for role in self._roles]
        if not all(lengths):
            example.drop_reason = "empty completion"
        elif limit is not None and max(lengths) > limit:
            example.drop_reason = f"completion over {self._limit_name}"
        if example.drop_reason:
            return False
        if any(self._encoder.find_special(row[name]) for name in ("prompt", *self._roles)):
            example.notes.add("special token as text")
        report = self._report
        report.kept += 1
        report.shortened += prompt.shortened
        _tally(report.notes, sorted(example.notes))
        policies = [row.get("chosen_policy"), row.get("rejected_policy")]
        if all(policies):
            _tally(report.policy_pairs, ["--".join(sorted(map(str, policies)))])
        return True


def _tally(counts: dict[str, int], keys: Iterable[str]) -> None:
    for key in keys:
        counts[key] = counts.get(key, 0) + 1
