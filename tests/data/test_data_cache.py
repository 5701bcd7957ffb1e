import copy
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest
import tiny
import tokenizers
import transformers
from data_helpers import (
    PROMPT_ID,
    ROW,
    comparisons_from,
    pythia,
    raw_pair,
    sentencepiece_style,
    summaries_from,
    write_jsonl,
)
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import trl_tldr
from trl_tldr.data import DataConfig, loading
from trl_tldr.data.config import SOURCES
from trl_tldr.data.encoding import RowEncoder
from trl_tldr.errors import UserError


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "trl_tldr_tokens"


@pytest.fixture
def source(tmp_path):
    return Path(write_jsonl(tmp_path / "rows" / "train.jsonl", [ROW | {"post": f"Post {n}."} for n in range(20)]))


def load(source, tokenizer=None, **settings):
    dataset, report = summaries_from(source, tokenizer or sentencepiece_style(), **settings)
    return dataset[:], report


def entries(folder):
    return sorted(folder.glob("*"))


def forbid_tokenising(monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", lambda *_, **__: pytest.fail("tokenised"))


def before_tokenising(monkeypatch, action):
    def encode(encoder, examples, encode=RowEncoder.encode):
        action()
        return encode(encoder, examples)

    monkeypatch.setattr(RowEncoder, "encode", encode)


def letters(vocabulary="abc", merges=(("a", "b"),), **options):
    ids = {token: number for number, token in enumerate(["?", "<eos>", "<end>", *vocabulary, "ab", "bc"])}
    backend = Tokenizer(models.BPE(ids, list(merges), unk_token="?", **options))
    backend.add_special_tokens(["<eos>", "<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<end>")


@pytest.mark.parametrize("loader", [summaries_from, comparisons_from])
def test_a_hit_equals_a_miss_without_running_the_tokenizer(tmp_path, monkeypatch, caplog, loader):
    posts = [PROMPT_ID | {"post": f"Post {n}." + "\nMore." * n} for n in range(30)] + [PROMPT_ID | {"title": ""}]
    rows = [raw_pair(info=post, summary="Cat.", confidence=7) for post in [*posts, PROMPT_ID | {"post": ""}]]
    source, tokenizer = write_jsonl(tmp_path / "rows.jsonl", rows), pythia()
    monkeypatch.setattr(loading, "_BATCH_ROWS", 8)
    caplog.set_level("INFO", "trl_tldr")

    missed, report = loader(source, tokenizer, max_query_length=48, validation_fraction=0.1)
    logged = caplog.messages
    caplog.clear()
    forbid_tokenising(monkeypatch)
    hit, hit_report = loader(source, tokenizer, max_query_length=48, validation_fraction=0.1)

    assert report.shortened and report.dropped and report.notes and report.held_out
    assert (hit_report, repr(hit_report), caplog.messages) == (report, repr(report), logged)
    assert hit.data.table.equals(missed.data.table, check_metadata=True) and hit.info == missed.info
    assert hit.cache_files == hit.map(lambda row: {"one": 1}).cache_files == missed.cache_files == []


def test_a_moved_file_hits_and_is_reported_by_its_new_name(source, monkeypatch):
    rows, _ = load(source)
    moved = shutil.move(source, "moved.jsonl")
    forbid_tokenising(monkeypatch)

    found, report = load(moved, comparisons="bundled:comparisons")

    assert (found, report.source) == (rows, "moved.jsonl")


def test_padding_and_truncation_left_by_another_call_still_hit(source, monkeypatch):
    tokenizer = letters()
    expected = load(source, tokenizer)
    tokenizer(["abc"], padding=True, truncation=True, max_length=1)
    forbid_tokenising(monkeypatch)

    assert load(source, tokenizer) == expected


def test_an_edit_that_keeps_size_and_time_misses(source):
    load(source)
    before = source.stat()
    source.write_text(source.read_text().replace("Loud", "Calm"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert load(source)[0]["completion"][0] == " Calm cat."


def test_a_file_that_changes_during_a_load_is_not_kept(source, folder, monkeypatch):
    before_tokenising(monkeypatch, lambda: write_jsonl(source, [ROW]))

    load(source)

    assert not entries(folder)


def test_the_same_bytes_under_another_extension_miss(source):
    load(source)

    with pytest.raises(UserError, match="not a readable Parquet file"):
        load(source.rename("rows.parquet"))


def test_each_split_has_its_entry_and_a_new_validation_file_ends_holding_out(source):
    def posts(split):
        return set(load(source.parent, split=split, validation_fraction=0.5)[0]["prompt"])

    assert not posts("train") & posts("validation")
    write_jsonl(source.with_name("validation.jsonl"), [ROW])
    assert (len(posts("train")), len(posts("validation"))) == (20, 1)


def test_summaries_and_comparisons_of_one_file_are_kept_apart(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [raw_pair(summary="Cat.")])
    summaries_from(source, letters())

    assert "chosen" in comparisons_from(source, letters())[0].column_names


OTHER_SETTINGS = {
    "template": "{post}",
    "columns": {"completion": "title"},
    "truncate_column": "title",
    "max_query_length": 100,
    "truncation": "token",
    "leading_space": False,
    "append_eos": False,
    "max_completion_length": 50,
    "max_comparison_length": 50,
    "validation_fraction": 0.5,
    "reward_columns": ["title"],
}
OTHER_CHAT_SETTINGS = {
    "chat": False,
    "chat_template": "other.jinja",
    "system_prompt": "Be brief.",
    "chat_template_kwargs": {"tone": "dry"},
}


# Augmented rows are never cached.
@pytest.mark.parametrize("name", sorted(vars(DataConfig()).keys() - {*SOURCES, "augment"}))
def test_another_setting_misses(source, folder, name):
    for file, mark in (("own.jinja", "#"), ("other.jinja", "*")):
        Path(file).write_text("{% for turn in messages %}" + mark + " {{ turn.content }}\n{% endfor %}")
    chat = {"chat": True, "chat_template": "own.jinja"} if name in OTHER_CHAT_SETTINGS else {}
    for settings in (chat, chat | {name: (OTHER_SETTINGS | OTHER_CHAT_SETTINGS)[name]}):
        load(source, copy.deepcopy(pythia()), **settings)

    assert len(entries(folder)) == 2


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("model", letters(vocabulary="cba").backend_tokenizer.model),
        ("model", letters(merges=[("b", "c")]).backend_tokenizer.model),
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", pre_tokenizers.Whitespace()),
        ("post_processor", processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 2)])),
    ],
)
def test_another_part_in_the_same_tokenizer_misses(source, folder, part, value):
    tokenizer = letters()
    load(source, tokenizer)
    setattr(tokenizer.backend_tokenizer, part, value)
    load(source, tokenizer)

    assert len(entries(folder)) == 2


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["cat"]),
        lambda tokenizer: tokenizer.add_special_tokens({"eos_token": "<end>", "pad_token": "<eos>"}),
        lambda tokenizer: setattr(tokenizer, "sep_token", "a"),
        lambda tokenizer: setattr(tokenizer, "chat_template", "{{ messages }}"),
    ],
    ids=["added token", "EOS", "special token", "chat template"],
)
def test_other_tokens_or_another_chat_template_miss(source, folder, change):
    tokenizer = letters()
    load(source, tokenizer)
    change(tokenizer)
    load(source, tokenizer)

    assert len(entries(folder)) == 2


def test_another_library_version_misses(source, folder, monkeypatch):
    load(source)
    monkeypatch.setattr(tokenizers, "__version__", "0.0.1")
    load(source)

    assert len(entries(folder)) == 2


@pytest.mark.slow
def test_another_process_hits_until_the_data_code_is_edited(source, folder, tmp_path):
    script = f"from data_helpers import *; summaries_from({str(source)!r})"
    package = shutil.copytree(Path(trl_tldr.__file__).parent, tmp_path / "trl_tldr")  # first on a script's path
    summaries_from(source)
    [entry] = entries(folder)
    written = entry.stat().st_ino  # a hit changes the time, and writing again would make a new file

    tiny.run_python("-c", script, first_on_path=Path(__file__).parent)
    assert entries(folder) == [entry] and entry.stat().st_ino == written

    with (package / "data" / "truncation.py").open("a") as file:
        file.write("_SLACK = 5\n")
    tiny.run_python("-c", script, first_on_path=Path(__file__).parent)
    assert len(entries(folder)) == 2


def test_a_hub_dataset_hits_until_its_rows_change(source, monkeypatch):
    load_dataset = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _: load_dataset(str(source.parent)))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    expected = load("org/name")
    with monkeypatch.context() as patch:
        forbid_tokenising(patch)
        assert load("org/name") == expected

    write_jsonl(source, [ROW | {"summary": "Revised."}])

    assert load("org/name")[0]["completion"] == [" Revised."]


def test_a_hub_dataset_without_files_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda _: {"train": datasets.Dataset.from_list([ROW])})

    assert load("org/name")[1].kept == 1 and not entries(folder)


def test_a_pipe_is_read_once_and_not_kept(folder):
    os.mkfifo("rows.csv")
    threading.Thread(target=Path("rows.csv").write_text, args=["prompt,completion\na,b\n"], daemon=True).start()

    assert load("rows.csv")[1].kept == 1 and not entries(folder)


def with_python_step():
    class Unchanged:
        def normalize(self, text):
            pass

    tokenizer = letters()
    tokenizer.backend_tokenizer.normalizer = normalizers.Normalizer.custom(Unchanged())
    return tokenizer


def of_own_class():
    class Own(transformers.PreTrainedTokenizerFast):
        pass

    return Own(tokenizer_object=letters().backend_tokenizer, eos_token="<eos>")


@pytest.mark.parametrize(
    "make",
    [with_python_step, of_own_class, lambda: letters(dropout=0.5), lambda: transformers.ByT5Tokenizer()],
    ids=["Python step", "own class", "dropout", "Python tokenizer"],
)
def test_a_tokenizer_that_no_key_describes_is_not_kept(source, folder, make):
    assert load(source, make())[1].kept == 20 and not entries(folder)


def test_disabled_caching_neither_reads_nor_writes(source, folder, monkeypatch):
    load(source)
    batches = []
    before_tokenising(monkeypatch, lambda: batches.append(1))
    datasets.disable_caching()
    try:
        load(source)
        load(source, append_eos=False)
    finally:
        datasets.enable_caching()

    assert (len(batches), len(entries(folder))) == (2, 1)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda whole: whole[: len(whole) // 2], lambda whole: whole.replace(b'"kept": 20', b'"kept": 21')],
    ids=["empty", "half", "one byte"],
)
def test_a_damaged_entry_is_made_again(source, folder, damage):
    expected = load(source)
    [entry] = entries(folder)
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))

    assert entry.read_bytes() != whole
    assert load(source) == expected and entry.read_bytes() == whole


def test_writers_at_once_leave_one_whole_entry(source, folder, monkeypatch, caplog):
    together, replace = threading.Barrier(3, timeout=30), Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: (together.wait(), replace(*paths)))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(load, [source] * 3, [letters() for _ in range(3)]))
    forbid_tokenising(monkeypatch)

    assert results == [load(source, letters())] * 3 and len(entries(folder)) == 1 and not caplog.messages


def test_a_folder_that_cannot_be_made_costs_one_log_line(source, folder, caplog):
    folder.parent.touch()  # unlike a mode, this stops root too

    assert load(source) == load(source)
    [message] = caplog.messages
    assert str(folder) in message and "HF_DATASETS_CACHE" in message


def test_a_write_that_runs_out_of_room_leaves_nothing_behind(source, folder, caplog):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        _, report = load(source)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (report.kept, entries(folder), len(caplog.messages)) == (20, [], 1)


def test_only_the_owner_can_read_an_entry(source, folder):
    load(source)

    assert [entry.stat().st_mode & 0o777 for entry in entries(folder)] == [0o600]


def set_idle(path, days):
    os.utime(path, (time.time() - days * 86400,) * 2)


def test_what_has_long_been_unused_is_removed_and_use_keeps_a_split(source, folder):
    load(source)
    [used] = entries(folder)
    load(source, max_query_length=99)
    (folder / "tmp-of-a-killed-process").mkdir()
    for path in entries(folder):
        set_idle(path, 40)
    (folder / "tmp-being-written").mkdir()

    load(source)

    assert entries(folder) == sorted([used, folder / "tmp-being-written"])


@pytest.mark.parametrize(("limit", "value"), [("MOST_FILES", 3), ("MOST_BYTES", 2500)])
def test_a_full_cache_loses_the_splits_that_were_used_longest_ago(source, folder, monkeypatch, limit, value):
    load(source)
    [own] = entries(folder)
    for days in (1, 2, 3):
        (folder / f"idle-{days}").write_bytes(bytes(1000))
        set_idle(folder / f"idle-{days}", days)
    monkeypatch.setattr(f"trl_tldr.data.cache.{limit}", value + own.stat().st_size * (limit == "MOST_BYTES"))

    load(source)

    assert {path.name for path in entries(folder)} == {own.name, "idle-1", "idle-2"}
