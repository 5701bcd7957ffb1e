"""The public loaders: a source's split as a tokenised dataset, with its report."""

import hashlib
import json
import re
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trl_tldr.data.augmenting import Augment, augmented
from trl_tldr.data.chat.borrowing import borrow_template
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import CHAT, REPLY
from trl_tldr.data.config import SOURCES, DataConfig
from trl_tldr.data.encoding import RowEncoder, prompt_encoder
from trl_tldr.data.feedback import LABEL
from trl_tldr.data.files import EVERY_COLUMN, TABLES, format_of
from trl_tldr.data.prompt_keys import prompt_key
from trl_tldr.data.rankings import RANKING
from trl_tldr.data.report import DataReport, LengthStats, format_counts
from trl_tldr.data.schemas import TEXT_LABELS, Example, RowParser, wanted_columns
from trl_tldr.data.sources import NEWS_SPLIT, TEST, Reader, open_source
from trl_tldr.data.tables import LeftOut, column_key
from trl_tldr.data.templates import Draft
from trl_tldr.data.truncation import Prompt, fit_prompt, limit_of
from trl_tldr.errors import UserError

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase

Split = Literal["train", "validation", "validation_cnndm"]

PROMPT_ID = "_post"  # a column that names a row's prompt by a hash of its whole text, however that was cut
KEYS = "_keys"  # the `prompt_key` of its prompt and, after a space, that of its own fields if it is another
COLUMNS = "_columns"  # of a row of `prompts`, as JSON, since their types may differ from row to row

_LITERAL = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d{1,17})?|true|false", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}", re.ASCII)
_BATCH_ROWS = 1000
# Taken on import: after an edit, the files no longer hold the code that runs.
_CODE = [hashlib.sha256(path.read_bytes()).digest() for path in sorted(Path(__file__).parent.rglob("[!.]*.py"))]


class _Kind(NamedTuple):
    source_name: str
    limit_name: str | None
    roles: tuple[str, ...]
    parse: Callable[[RowParser, Any], Example | list[Example]]

    def examples_in(self, parser: RowParser, row: Any) -> list[Example]:
        found = self.parse(parser, row)
        return found if isinstance(found, list) else [found]


_COMPLETIONS = _Kind("completions", "max_completion_length", ("completion",), RowParser.completion)
_PROMPTS = _Kind("prompts", None, ("completion",), RowParser.prompt)
_COMPARISONS = _Kind("comparisons", "max_comparison_length", ("chosen", "rejected"), RowParser.comparisons)
_FEEDBACK = _Kind("feedback", "max_comparison_length", ("completion",), RowParser.feedback)
_KINDS = {kind.source_name: kind for kind in (_PROMPTS, _COMPLETIONS, _COMPARISONS, _FEEDBACK)}


def load_completions(
    config: DataConfig, tokenizer: "PreTrainedTokenizerBase", split: Split
) -> tuple["Dataset", DataReport]:
    """Unpadded rows of `prompt`, `prompt_ids`, `completion` and `completion_ids`."""
    dataset, report = load_with_keys("completions", config, tokenizer, split)
    return dataset.remove_columns([PROMPT_ID, KEYS]), report


def load_comparisons(
    config: DataConfig, tokenizer: "PreTrainedTokenizerBase", split: Split
) -> tuple["Dataset", DataReport]:
    """Unpadded rows of `prompt`, `chosen` and `rejected`, each with its `_ids`.

    `batch`, `split`, `confidence`, `chosen_policy` and `rejected_policy` are null where the source lacks them. A
    ranking gives a row for each pair, and `_ranking` then tells the trainers which belong together.
    """
    dataset, report = load_with_keys("comparisons", config, tokenizer, split)
    return dataset.remove_columns([PROMPT_ID, KEYS]), report


def has_news_split(config: DataConfig) -> bool:
    return any(NEWS_SPLIT in open_source(source, (), "comparisons") for source in config.sources("comparisons"))


def has_chats(config: DataConfig) -> bool:
    """Whether policies answer conversations: by `chat`, or by the first usable prompt of any source, local or not."""
    if config.chat:
        return True
    kind, parser = _KINDS[config.prompt_source], RowParser(config, None)
    with suppress(UserError):  # loading the data will name the fault, and a finished run opens without its data
        for reader, _ in _open_split(kind, config, "train"):
            rows = (row for _, row in reader.rows() if not isinstance(row, LeftOut))
            examples = (example for row in rows for example in kind.examples_in(parser, row))
            first = next((example for example in examples if not example.drop_reason), None)
            if first is not None and first.draft.chat is not None:
                return True
    return False


def read_comparisons(
    config: DataConfig, split: Split, with_ties: bool = False, columns: Collection[str] = ()
) -> tuple[list[dict[str, Any]], DataReport]:
    """Votes of `prompt`, `a`, `b` and `winner` as uncut text. Of `chosen` and `rejected`, `a` is the first.

    Those of a row's cells that `columns` names by their keys are kept under `columns`.
    """
    report, rows = DataReport(", ".join(config.sources("comparisons")), split), []
    readers = _open_split(_COMPARISONS, config, split, columns)
    for example in _examples(_COMPARISONS, config, RowParser(config, None), report, readers):
        report.read += 1
        if example.drop_reason and not (with_ties and example.drop_reason == "tie"):
            report.dropped[example.drop_reason] = report.dropped.get(example.drop_reason, 0) + 1
        else:
            sides = dict(zip("ab" if example.winner == "a" else "ba", example.completions, strict=True))
            cells = {column_key(name): cell for name, cell in example.columns.items() if column_key(name) in columns}
            kept: dict[str, Any] = {"columns": cells} if columns else {}
            rows.append({"prompt": example.draft.render(), **sides, "winner": example.winner, **kept})
    report.kept, report.prompts = len(rows), len({prompt_key(str(row["prompt"])) for row in rows})
    if not rows:
        raise UserError(f"{report.source} has no {split} rows left: {_why_empty(config, report)}")
    return rows, report


def read_training_keys(name: str, config: DataConfig) -> set[str]:
    """The `KEYS` of the training split of one of `SOURCES`, for which nothing is tokenised."""
    kind, report, keys = _KINDS[name], DataReport(name, "train"), set[str]()
    for example in _examples(kind, config, RowParser(config, None), report, _open_split(kind, config, "train")):
        if not example.drop_reason:
            keys.update(example.labels[KEYS].split())
            keys.update(turn_keys(example.draft.chat) if kind is _COMPLETIONS else ())
    return keys


def turn_keys(packed: str | None) -> set[str]:
    """Those of a conversation up to each turn of the user's, for SFT learns to answer all of them."""
    if not packed:
        return set()
    chat = Chat.unpack(packed)
    return {prompt_key(chat.with_messages(chat.messages[: at + 1])) for at in chat.turns_of("user")}


def encode_prompt(
    config: DataConfig, tokenizer: "PreTrainedTokenizerBase", fields: dict[str, Any]
) -> tuple[list[int], bool]:
    """The ids that the loaders would give one prompt, and whether it was shortened."""
    try:
        prompt = build_prompt(config, tokenizer, fields)
    except UserError as error:
        raise UserError(f"Cannot build the prompt: {error}") from None
    return list(prompt.ids), prompt.shortened


def build_prompt(config: DataConfig, tokenizer: "PreTrainedTokenizerBase", row: Any) -> Prompt:
    borrow_template(tokenizer, config.chat_template)
    config = replace(config, columns={role: name for role, name in config.columns.items() if role != "completion"})
    example = RowParser(config, tokenizer.eos_token).prompt(row)
    if example.drop_reason:
        raise UserError(f"The prompt cannot be used ({example.drop_reason}). Give some text.")
    encoder = prompt_encoder(config, tokenizer)
    prompt = fit_prompt(example.draft, config, encoder)
    if prompt is None:
        limit = limit_of(example.draft, config, encoder)
        subject = "the model's limit" if config.query_limit(example.draft) is None else "`max_query_length`"
        cutting = f"with `truncation: {config.truncation}`" if example.draft.may_cut else "and has no field to cut"
        raise UserError(
            f"The prompt does not fit {subject} ({limit}) {cutting}. Raise the limit, shorten the text, or name a "
            "`truncate_column`."
        )
    return prompt


def load_with_keys(
    name: str, config: DataConfig, tokenizer: "PreTrainedTokenizerBase", split: str, augment: Augment | None = None
) -> tuple["Dataset", DataReport]:
    """One of `SOURCES`, with the columns `PROMPT_ID` and `KEYS`. `augment` is the function that the config names."""
    from datasets import Dataset

    from trl_tldr.data.cache import cached

    kind = _KINDS[name]
    source = ", ".join(config.sources(name))
    borrow_template(tokenizer, config.chat_template)
    if not config.sources(name):
        raise UserError(f"`data.{name}` is not set. Give a file, a folder or a Hub id.")
    if split not in ("train", "validation", NEWS_SPLIT, TEST) or not (readers := _open_split(kind, config, split)):
        raise UserError(f"The split is {split!r}. Choose train or validation.")
    report, parser = DataReport(source, split), RowParser(config, tokenizer.eos_token)
    examples = _examples(kind, config, parser, report, readers)
    fields = vars(config) | dict.fromkeys(SOURCES)  # a source counts by its content
    settings = (_CODE, kind.source_name, split, [(len(reader.files), is_own) for reader, is_own in readers], fields)
    files = [file for reader, _ in readers for file in reader.files] if all(r.files for r, _ in readers) else []
    if kind is _PROMPTS:
        tables = any(format_of(file) in TABLES for file in files)
        splits = (TEST,) if split == TEST else ("train", "validation")
        both = [reader for name in splits if tables for reader, _ in _open_split(kind, config, name)]
        files += [file for reader in both for file in reader.files]  # a column has one type in every split
        examples = _with_typed_columns(examples, both)
        if augment and split != TEST:
            examples = (_as_part_of(one, made) for one in examples for made in augmented(one, augment, split, parser))
            files = []  # the cache cannot know what the function depends on
        examples = map(_with_packed_columns, examples)
    build = partial(_tokenise, kind, config, tokenizer, examples, report)
    table, report = cached(build, files, tokenizer, settings) if _CODE else build()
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
    report.prompts = len(table[PROMPT_ID].unique())
    unanswered = table["completion"].null_count if kind is _PROMPTS else 0
    if 0 < unanswered < len(table):
        report.notes["no reference, so none is used"] = unanswered
    table = table.drop_columns(["completion", "completion_ids"] if unanswered else [])
    optional = [name for name in (CHAT, REPLY, RANKING) if name in table.column_names]
    table = table.drop_columns([name for name in optional if table[name].null_count == len(table)])
    for name in ("prompt", *kind.roles):
        if name in table.column_names:
            chunks = table[f"{name}_ids"].chunks
            report.lengths[name] = LengthStats.of([n for chunk in chunks for n in chunk.value_lengths().to_pylist()])
    return table, report


def _open_split(
    kind: _Kind, config: DataConfig, split: str, further: Collection[str] = ()
) -> list[tuple[Reader, bool]]:
    """For each source, where the split's rows are, and whether it sets its validation rows apart itself."""
    wanted = wanted_columns(config).union([EVERY_COLUMN] if kind is _PROMPTS else further)
    use = TEST if split == TEST else kind.source_name
    opened = (open_source(source, wanted, use) for source in config.sources(kind.source_name))
    if split in (NEWS_SPLIT, TEST):
        return [(readers[split], True) for readers in opened if split in readers]
    return [(readers[split], True) if "validation" in readers else (readers["train"], False) for readers in opened]


def _examples(
    kind: _Kind, config: DataConfig, parser: RowParser, report: DataReport, readers: list[tuple[Reader, bool]]
) -> Iterator[Example]:
    held_out, numbers = 0, count()
    hashes: dict[str, str] = {}  # by key, so that every spelling of a prompt has the hash of the first
    for reader, has_validation in readers:
        for place, row in reader.rows():
            if isinstance(row, LeftOut):
                if has_validation or report.split == "train":
                    yield Example(Draft(("", ""), ""), drop_reason=row.reason)
                continue
            try:
                examples = kind.examples_in(parser, row)
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            number = next(numbers)
            for example in examples:
                prompt, example.columns = example.draft.render(), example.columns or row
                own_hash = prompt_hash(prompt)
                side = report.split if has_validation else _side(own_hash, config.validation_fraction)
                if side == "validation" and not has_validation:
                    held_out += 1
                if side == report.split:
                    keys = _keys_of(example, prompt)
                    example.labels |= {PROMPT_ID: hashes.setdefault(keys[0], own_hash), KEYS: " ".join(keys)}
                    if example.is_ranked:  # with its prompt's checksum, so that datasets can be concatenated
                        example.labels[RANKING] = (zlib.crc32(own_hash.encode()) << 31) + number
                    yield example
    report.held_out = None if all(has_validation for _, has_validation in readers) else held_out


def _keys_of(example: Example, prompt: str) -> list[str]:
    return [prompt_key(text) for text in dict.fromkeys([prompt, example.given or prompt])]


def _as_part_of(source: Example, made: Example) -> Example:
    """It counts as the prompt that it was made from, and a model that trains on it has seen both."""
    if made.drop_reason:
        return made
    keys = dict.fromkeys([*source.labels[KEYS].split(), *_keys_of(made, made.draft.render())])
    return replace(made, labels=source.labels | {KEYS: " ".join(keys)})


def _with_typed_columns(examples: Iterator[Example], tables: list[Reader]) -> Iterator[Example]:
    texts = _text_columns(tables)
    for example in examples:
        cells = {name: cell for name, cell in example.columns.items() if tables and isinstance(cell, str)}
        typed = {name: json.loads(cell.lower() or "null") for name, cell in cells.items() if name not in texts}
        yield replace(example, columns=example.columns | typed)


def _with_packed_columns(example: Example) -> Example:
    return replace(example, labels=example.labels | {COLUMNS: json.dumps(example.columns, default=str)})


def _text_columns(tables: list[Reader]) -> set[str]:
    """A table has only text. A column of it becomes numbers if that loses nothing, which it would of `007`."""
    rows = (row for reader in tables for _, row in reader.rows() if isinstance(row, dict))
    cells = {(str(name).strip(), str(cell)) for row in rows for name, cell in row.items() if cell}
    texts = {name for name, cell in cells if not _LITERAL.fullmatch(cell)}
    clear = texts | {name for name, cell in cells if "." in cell and not _THOUSANDS.fullmatch(cell)}
    if ambiguous := [(name, cell) for name, cell in cells if name not in clear and cell.endswith(".000")]:
        name, cell = min(ambiguous)
        raise UserError(
            f"In the column {name!r}, {cell} may mean {cell[:-4]} or {cell.replace('.', '')}. "
            "Save the numbers without thousands separators and needless zeros, or as JSONL."
        )
    return texts


def prompt_hash(prompt: str) -> str:
    return hashlib.sha256(prompt.encode()).hexdigest()[:16]


def _side(hashed_prompt: str, validation_fraction: float) -> Split:
    """Depends on the uncut prompt alone, so not on the file, the row order, the tokenizer or the length limit."""
    position = int(hashed_prompt[:12], 16) / 2**48
    return "validation" if position < validation_fraction else "train"


def _schema(kind: _Kind, config: DataConfig) -> "pa.Schema":
    import pyarrow as pa

    texts = ("prompt", *kind.roles)
    types = dict.fromkeys(texts, pa.string()) | {f"{name}_ids": pa.list_(pa.int32()) for name in texts}
    if kind is _COMPARISONS:
        types |= dict.fromkeys(TEXT_LABELS, pa.string()) | {"confidence": pa.int32(), RANKING: pa.int64()}
    elif kind is _FEEDBACK:
        types[LABEL] = pa.bool_()
    else:
        types |= dict.fromkeys([COLUMNS] if kind is _PROMPTS else config.reward_keys, pa.string())
    return pa.schema(types | dict.fromkeys([PROMPT_ID, KEYS, CHAT, REPLY], pa.string()))


def _why_empty(config: DataConfig, report: DataReport) -> str:
    if report.dropped:
        return f"every row was dropped, for {format_counts(report.dropped)}. Fix the rows or raise the limit."
    if report.held_out is None or (report.split == "train" and not report.held_out):
        return "there are none to read. Check the source."
    return (
        f"it has no validation split, and `validation_fraction` {config.validation_fraction} holds out "
        f"{'none' if report.split == 'validation' else 'all'} of its prompts. Change that, add prompts, or give a "
        "folder with a train and a validation file."
    )
