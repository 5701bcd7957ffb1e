import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import REDDIT, ROW, comparisons_from, raw_pair, summaries_from

from trl_tldr.data.files import MAX_ROW_CHARACTERS
from trl_tldr.errors import UserError

ROWS = [
    ROW,
    {"subreddit": "null", "title": "NA", "post": 'Café; "yes", 1,5\tx\u2028y', "summary": "007"},
]
EXPECTED = [(REDDIT.format(**row), " " + row["summary"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", rows=ROWS):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def texts_in(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row["prompt"], row["completion"]) for row in summaries_from(path, **settings)[0]]


FILES = {
    "plain.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "blank-lines.JSONL": "\n" + JSONL.replace("\n", "\n \n"),
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "header-case.csv": table().replace("subreddit,title", "SubReddit, TITLE "),
    "title-row.csv": "Summary\nExported 1, 2\n\n" + table(),
    "separator-hint.csv": "sep=;\n" + table(";"),
    "empty-rows.csv": table() + ",,,\n\n",
    "repeated-header.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
    "extra-columns.csv": table(rows=[{"": 0, "info": "x", **row} for row in ROWS]),
    "padded.csv": table("|").replace("|", "| "),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("windows", [False, True])
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, windows):
    content = "\ufeff" + FILES[name].replace("\n", "\r\n") if windows else FILES[name]

    assert texts_in(tmp_path / name, content) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["excel.csv", "excel.tsv", "excel.csv.gz"])
def test_a_table_as_excel_encodes_it(tmp_path, name, encoding):
    rows = [ROW, ROW | {"post": "Naïve “café” – €5", "summary": "Größe"}]
    content = table("\t" if "tsv" in name else ";", rows).encode(encoding)

    texts = texts_in(tmp_path / name, gzip.compress(content) if name.endswith(".gz") else content)

    assert texts == [(REDDIT.format(**row), " " + row["summary"]) for row in rows]


def test_json_in_utf16_and_parquet_in_gzip(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")

    assert texts_in(tmp_path / "a.jsonl", JSONL.encode("utf-16")) == EXPECTED
    assert texts_in(tmp_path / "a.parquet.gz", gzip.compress((tmp_path / "a.parquet").read_bytes())) == EXPECTED


@pytest.mark.parametrize(
    "cells", [['"Hi" she said', "x"], ['"Open', "x", 'shut"'], ['"All of it"', "x"], ['"a, b"', 'a 5" nail']]
)
def test_a_plain_tsv_keeps_its_quotes(tmp_path, cells):
    content = "prompt\tcompletion\n" + "".join(f"Q:\t{cell}\n" for cell in cells)

    assert texts_in(tmp_path / "a.tsv", content) == [("Q:", f" {cell}") for cell in cells]
    assert texts_in(tmp_path / "b.tsv", table("\t", [{"prompt": "Q:", "completion": cell} for cell in cells])) == [
        ("Q:", f" {cell}") for cell in cells
    ]


def test_joined_files_lose_their_headers_and_nan_is_no_summary_and_both_are_counted(tmp_path):
    reordered = [dict(reversed(ROWS[1].items()))]
    (tmp_path / "a.csv").write_text(f"\ufeff{table(rows=ROWS[:1])}\ufeff{table(rows=reordered)}", encoding="utf-8")
    (tmp_path / "a.jsonl").write_text(f"{JSONL}\ufeff{json.dumps(ROW | {'summary': float('nan')})}", encoding="utf-8")

    assert texts_in(tmp_path / "a.csv") == EXPECTED == texts_in(tmp_path / "a.jsonl")
    assert summaries_from(tmp_path / "a.csv")[1].dropped == {"repeated header": 1}
    assert summaries_from(tmp_path / "a.jsonl")[1].dropped == {"empty completion": 1}


def test_every_shard_of_a_folder_is_read_and_any_other_file_is_named(tmp_path, caplog):
    for number, name in enumerate(
        ("train-0.jsonl", "train-1.jsonl.gz", "train-2 (1).jsonl", "more.jsonl", "train-3.zst")
    ):
        content = json.dumps(ROW | {"summary": str(number)}).encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    assert [summary for _, summary in texts_in(tmp_path)] == [" 0", " 1", " 2"]
    assert "not read: more.jsonl, train-3.zst." in caplog.text
    (tmp_path / "train-2.jsonl").write_text(JSONL)
    with pytest.raises(UserError, match="more than once"):
        texts_in(tmp_path)


def test_a_cells_leading_space_is_text(tmp_path):
    assert texts_in(tmp_path / "a.csv", "prompt,completion\nQ:, a\n", leading_space=False) == [("Q:", " a")]


def test_a_cell_can_exceed_the_csv_modules_default_limit(tmp_path):
    assert len(texts_in(tmp_path / "a.csv", table(rows=[ROW | {"post": "word " * 40_000}]))) == 1


def test_parquet_gives_the_same_text_and_reads_nested_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist([row | {"query_token": [1]} for row in ROWS]), tmp_path / "a.parquet")
    pq.write_table(pa.Table.from_pylist([raw_pair(choice=1, extra={"confidence": 3})]), tmp_path / "b.parquet")

    [pair], _ = comparisons_from(tmp_path / "b.parquet")

    assert texts_in(tmp_path / "a.parquet") == EXPECTED
    assert (pair["chosen"], pair["confidence"]) == (" Dog.", 3)


def test_a_message_lists_parquet_columns_that_were_not_decoded(tmp_path):
    pq.write_table(pa.table({"topic": ["a"], "answer": ["b"]}), tmp_path / "a.parquet")

    with pytest.raises(UserError, match=r"row 1: .*the row has 'topic', 'answer'"):
        texts_in(tmp_path / "a.parquet")


BROKEN = {
    "cut-off.jsonl": (JSONL + '{"post": "a\n', "line 3: invalid JSON"),
    "comma.json": ('[\n{"post": "a"}\n{}]', "line 3: invalid JSON"),
    "cyrillic.csv": ("post,summary\nПривет мир как дела,хорошо очень\n".encode("cp1251"), "not UTF-8"),
    "latin.jsonl": ('{"post": "café"}'.encode("cp1252"), "not UTF-8"),
    "utf16-unmarked.csv": ("post,summary\n".encode("utf-16-le"), "NUL byte"),
    "unquoted.csv": ('post,summary\n"a\nb",c\nWell, no,d\n', "line 4: the header has 2 columns but this row has 3"),
    "short.csv": ("post,summary\na\n", "line 2: the header has 2 columns but this row has 1"),
    "open-quote.csv": ('post,summary\n"a,b\nc,d\n', "line 2: malformed table"),
    "twice.csv": ("post,Post,summary\na,b,c\n", "'post' twice"),
    "unknown.csv": ("topic;answer\na;b\n", "the row has 'topic', 'answer'"),
    "header-only.csv": ("post,summary\n", "none to read"),
    "empty.csv": ("", "none to read"),
    "empty.jsonl": ("", "none to read"),
    "text.parquet": (JSONL, "not a readable Parquet file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name):
    content, message = BROKEN[name]

    with pytest.raises(UserError, match=f"{name}.*{message}"):
        texts_in(tmp_path / name, content)


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_a_row_past_the_size_limit_is_refused(tmp_path, layout):
    content = layout.format(json.dumps(ROW | {"post": "a" * (MAX_ROW_CHARACTERS + 1)}))

    with pytest.raises(UserError, match="1: the row is over the limit of 5,000,000 characters"):
        texts_in(tmp_path / "big.json", content)


@pytest.mark.parametrize("text", ["350°F", "5€", "a≥b", "°°°°€€≥≥", "Ã©"])
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    rows = [ROW | {"summary": f"Bake at {text} today."}] * 40

    assert texts_in(tmp_path / "a.csv", table(rows=rows).encode())[0][1] == f" Bake at {text} today."


@pytest.mark.parametrize(("after_header", "after_row"), [("", "\t"), ("\t", "")])
def test_a_stray_tab_does_not_make_a_plain_tsvs_quotes_join_rows(tmp_path, after_header, after_row):
    text = f'prompt\tsummary{after_header}\n"Hello there\tA\nhe is 6"\tB\nplain\tC{after_row}\n'

    found = texts_in(tmp_path / "a.tsv", text.encode())

    assert [prompt for prompt, _ in found] == ['"Hello there', 'he is 6"', "plain"]
