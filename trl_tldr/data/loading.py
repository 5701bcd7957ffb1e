"""The public loaders: a source's split as a tokenised dataset, with its report."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trl_tldr.data.config import DataConfig
from trl_tldr.data.encoding import RowEncoder, text_encoder
from trl_tldr.data.report import DataReport, LengthStats, format_counts
from trl_tldr.data.schemas import TEXT_LABELS, Example, RowParser, wanted_columns
from trl_tldr.data.sources import NEWS_SPLIT, Reader, open_source
from trl_tldr.data.truncation import fit_prompts
from trl_tldr.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase

Split = Literal["train", "validation", "validation_cnndm"]

_BATCH_ROWS = 1000
# Taken on import: after an edit, the files no longer hold the code that runs.
_CODE = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(Path(__file__).parent.glob("[!.]*.py"))]


class _Kind(NamedTuple):
    source_name: str
    limit_name: str
    roles: tuple[str, ...]
    parse: Callable[[RowParser, Any], Example]


_SUMMARIES = _Kind("summaries", "max_summary_length", ("completion",), RowParser.summary)
_COMPARISONS = _Kind("comparisons", "max_comparison_length", ("chosen", "rejected"), RowParser.comparison)


def load_summaries(
    config: DataConfig, tokenizer: "PreTrainedTokenizerBase", split: Split
) -> tuple["Dataset", DataReport]:
    """Unpadded rows of `prompt`, `prompt_ids`, `completion` and `completion_ids`."""
    return _load(_SUMMARIES, config, tokenizer, split)


def load_comparisons(
    config: DataConfig, tokenizer: "PreTrainedTokenizerBase", split: Split
) -> tuple["Dataset", DataReport]:
    """Unpadded rows of `prompt`, `chosen` and `rejected`, each with its `_ids`.

    `batch`, `split`, `confidence`, `chosen_policy` and `rejected_policy` are null where the source lacks them.
    """
    return _load(_COMPARISONS, config, tokenizer, split)


def has_news_split(source: str) -> bool:
    return NEWS_SPLIT in open_source(source, ())


def read_comparisons(config: DataConfig, split: Split) -> tuple[list[dict[str, Any]], DataReport]:
    """Rows of `prompt`, `chosen` and `rejected` as text, uncut, for a judge that has a tokenizer of its own."""
    report, rows = DataReport(str(config.comparisons), split), []
    for example in _examples(_COMPARISONS, config, RowParser(config, None), report, *_open_split(config, report)):
        report.read += 1
        if example.drop_reason:
            report.dropped[example.drop_reason] = report.dropped.get(example.drop_reason, 0) + 1
        else:
            rows.append(
                {"prompt": example.draft.render()} | dict(zip(_COMPARISONS.roles, example.completions, strict=True))
            )
    report.kept = len(rows)
    if not rows:
        raise UserError(f"{report.source} has no {split} rows left: {_why_empty(config, report)}")
    return rows, report


def encode_prompt(
    config: DataConfig, tokenizer: "PreTrainedTokenizerBase", fields: dict[str, str]
) -> tuple[list[int], bool]:
    """The ids that the loaders would give one post, and whether it was shortened."""
    try:
        example = RowParser(config, tokenizer.eos_token).prompt(fields)
    except UserError as error:
        raise UserError(f"Cannot build the prompt: {error}") from None
    if example.drop_reason:
        raise UserError("The post is empty. Give some text.")
    [prompt] = fit_prompts([example.draft], config, text_encoder(config, tokenizer))
    if prompt is None:
        raise UserError(
            f"The prompt does not fit `max_query_length` ({config.max_query_length}) with "
            f"`truncation: {config.truncation}`. Raise the limit or shorten the text."
        )
    return list(prompt.ids), prompt.shortened


def _load(
    kind: _Kind, config: DataConfig, tokenizer: "PreTrainedTokenizerBase", split: Split
) -> tuple["Dataset", DataReport]:
    from datasets import Dataset

    from trl_tldr.data.cache import cached

    source = getattr(config, kind.source_name)
    if source is None:
        raise UserError(f"`data.{kind.source_name}` is not set. Give a file, a folder or a Hub id.")
    if split not in ("train", "validation") and not (split == NEWS_SPLIT and has_news_split(source)):
        raise UserError(f"The split is {split!r}. Choose train or validation.")
    report = DataReport(source, split)
    reader, has_validation = _open_split(config, report)
    examples = _examples(kind, config, RowParser(config, tokenizer.eos_token), report, reader, has_validation)
    fields = vars(config) | {"summaries": None, "comparisons": None}  # a source counts by its content
    settings = (_CODE, kind.source_name, split, has_validation, fields)
    build = partial(_tokenise, kind, config, tokenizer, examples, report)
    table, report = cached(build, reader.files, tokenizer, settings) if _CODE else build()
    # Without a fingerprint, `datasets` copies the whole table to hash it.
    return Dataset(table, fingerprint=uuid.uuid4().hex), replace(report, source=source)


def _tokenise(
    kind: _Kind,
    config: DataConfig,
    tokenizer: "PreTrainedTokenizerBase",
    examples: Iterator[Example],
    report: DataReport,
) -> tuple["pa.Table", DataReport]:
    import pyarrow as pa

    encoder = RowEncoder(config, tokenizer, kind.roles, kind.limit_name, report)
    schema, batches = _schema(kind, config), []
    while batch := list(islice(examples, _BATCH_ROWS)):
        batches.append(pa.RecordBatch.from_pylist(encoder.encode(batch), schema))
    if not report.kept:
        raise UserError(f"{report.source} has no {report.split} rows left: {_why_empty(config, report)}")
    table = pa.Table.from_batches([batch for batch in batches if batch.num_rows])
    for name in ("prompt", *kind.roles):
        chunks = table[f"{name}_ids"].chunks
        report.lengths[name] = LengthStats.of([n for chunk in chunks for n in chunk.value_lengths().to_pylist()])
    return table, report


def _open_split(config: DataConfig, report: DataReport) -> tuple[Reader, bool]:
    """Where the split's rows are, and whether the source itself sets its validation rows apart."""
    readers = open_source(report.source, wanted_columns(config))
    has_validation = "validation" in readers or report.split == NEWS_SPLIT
    return readers[report.split if has_validation else "train"], has_validation


def _examples(
    kind: _Kind, config: DataConfig, parser: RowParser, report: DataReport, reader: Reader, has_validation: bool
) -> Iterator[Example]:
    held_out = 0
    for place, row in reader.rows():
        try:
            example = kind.parse(parser, row)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        side = report.split if has_validation else _side(example.draft.render(), config.validation_fraction)
        held_out += side == "validation"
        if side == report.split:
            yield example
    report.held_out = None if has_validation else held_out


def _side(prompt: str, validation_fraction: float) -> Split:
    """Depends on the uncut prompt alone, so not on the file, the row order, the tokenizer or the length limit."""
    position = int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:6], "big") / 2**48
    return "validation" if position < validation_fraction else "train"


def _schema(kind: _Kind, config: DataConfig) -> "pa.Schema":
    import pyarrow as pa

    texts = ("prompt", *kind.roles)
    types = dict.fromkeys(texts, pa.string()) | {f"{name}_ids": pa.list_(pa.int32()) for name in texts}
    if kind is _COMPARISONS:
        types |= dict.fromkeys(TEXT_LABELS, pa.string()) | {"confidence": pa.int32()}
    else:
        types |= dict.fromkeys(config.reward_keys, pa.string())
    return pa.schema(types)


def _why_empty(config: DataConfig, report: DataReport) -> str:
    if report.dropped:
        return f"every row was dropped, for {format_counts(report.dropped)}. Fix the rows or raise the limit."
    if report.held_out is None or (report.split == "train" and not report.held_out):
        return "there are none to read. Check the source."
    return (
        f"it has no validation split, and `validation_fraction` {config.validation_fraction} holds out "
        f"{'none' if report.split == 'validation' else 'all'} of its posts. Change that, add posts, or give a "
        "folder with a train and a validation file."
    )
