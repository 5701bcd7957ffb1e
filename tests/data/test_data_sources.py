import datasets
import pytest
import tiny
from data_helpers import (
    PROMPT,
    ROW,
    comparisons,
    comparisons_from,
    pythia,
    raw_pair,
    summaries,
    summaries_from,
    write_jsonl,
)

from trl_tldr.data import DataConfig, check_source, load_comparisons
from trl_tldr.data.encoding import RowEncoder
from trl_tldr.errors import UserError


def folder_of(folder, *names):
    for name in names:
        write_jsonl(folder / name, [ROW | {"summary": name}])
    return str(folder)


def completions(source, split):
    return [text.strip() for text in summaries_from(source, split=split)[0]["completion"]]


@pytest.mark.parametrize("name", ["validation.jsonl", "valid.json", "Val.jsonl", "dev.jsonl"])
def test_a_folder_gives_each_split_its_own_file(tmp_path, name):
    source = folder_of(tmp_path, "train.jsonl", name, "test.jsonl", "validation_cnndm.jsonl", "trainer_state.json")

    assert (completions(source, "train"), completions(source, "validation")) == (["train.jsonl"], [name])
    assert summaries_from(source, validation_fraction=0.99)[1].held_out is None


def test_shards_under_data_are_read_in_order(tmp_path):
    shards = ["data/train-00000-of-00002-9f.jsonl", "data/train-00001-of-00002-1a.jsonl"]

    assert completions(folder_of(tmp_path, *shards), "train") == shards


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["posts.jsonl", "dev.jsonl"], "no train file; it holds dev.jsonl, posts.jsonl"),
        (["train.jsonl", "train.json"], "more than once"),
        (["train.jsonl", "val.jsonl", "dev.jsonl"], "more than once"),
        (["train-00000-of-00002.jsonl"], "needs 2 shards"),
    ],
)
def test_a_folder_without_one_clear_set_of_files_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        check_source(folder_of(tmp_path, *names))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("data/train.jsonl", "does not exist"),
        ("./data", "does not exist"),
        ("a/b/c", "does not exist"),
        ("posts.xlsx", "unknown extension"),
        ("bundled:posts", "bundled:summaries"),
        ("", "empty"),
    ],
)
def test_a_source_that_cannot_work_is_refused(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "posts.xlsx").touch()

    with pytest.raises(UserError, match=message):
        check_source(source)


def test_an_unset_source_is_named():
    with pytest.raises(UserError, match=r"`data\.comparisons` is not set"):
        load_comparisons(DataConfig(completions="bundled:summaries"), pythia(), "train")


def test_a_hub_dataset_gives_its_splits(monkeypatch):
    splits = {
        name: datasets.Dataset.from_list([ROW | {"summary": name, "query_token": [1, 2]}])
        for name in ("train", "validation_cnndm", "valid", "test")
    }
    monkeypatch.setattr(datasets, "load_dataset", {"org/name": datasets.DatasetDict(splits)}.get)

    assert (completions("org/name", "train"), completions("org/name", "validation")) == (["train"], ["valid"])
    assert summaries_from("org/name")[0][0]["prompt"] == PROMPT


def test_a_hub_failure_mentions_both_readings(monkeypatch):
    def unreachable(name):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)

    with pytest.raises(UserError, match=r"not a local path.*Hub dataset failed: offline"):
        summaries_from("org/name")


def test_held_out_posts_are_the_same_in_summaries_and_comparisons(tmp_path):
    posts = [ROW | {"post": f"Post {n}."} for n in range(300)]
    pairs = [raw_pair(info=post, choice=choice) for choice in (0, 1) for post in reversed(posts)]

    train, train_report = summaries(tmp_path, posts, validation_fraction=0.3)
    validation, report = summaries(tmp_path, posts, validation_fraction=0.3, split="validation")
    validation_pairs, _ = comparisons(tmp_path, pairs, validation_fraction=0.3, split="validation")

    assert 66 <= len(validation) <= 114  # 90, within three standard deviations
    assert len({*train["prompt"], *validation["prompt"]}) == len(train) + len(validation) == 300
    assert sorted(validation_pairs["prompt"]) == sorted([*validation["prompt"]] * 2)
    assert train_report.held_out == report.held_out == report.read == len(validation)


def test_holding_out_nothing_names_the_fraction(tmp_path):
    with pytest.raises(UserError, match=r"`validation_fraction` 0\.0 holds out none"):
        summaries(tmp_path, [ROW], split="validation")


def test_the_bundled_sample_shares_its_split_and_does_not_reward_length():
    posts = {split: summaries_from("bundled:summaries", split=split)[0] for split in ("train", "validation")}

    assert not set(posts["train"]["prompt"]) & set(posts["validation"]["prompt"])
    for split, size in [("train", 64), ("validation", 16)]:
        pairs, _ = comparisons_from("bundled:comparisons", split=split)
        longer_wins = sum(len(pair["chosen_ids"]) > len(pair["rejected_ids"]) for pair in pairs)
        assert (len(posts[split]), len(pairs)) == (size, 3 * size)
        assert set(pairs["prompt"]) == set(posts[split]["prompt"])
        assert 0.45 < longer_wins / len(pairs) < 0.55


def test_forgetting_prompts_bounds_what_is_held_and_changes_no_row(monkeypatch):
    def load():
        dataset, report = load_comparisons(DataConfig(comparisons="bundled:comparisons"), tiny.tokenizer(), "train")
        return dataset[:], report

    def encode(encoder, examples, encode=RowEncoder.encode):
        held.append(len(encoder._prompts))
        return encode(encoder, examples)

    whole, held = load(), []
    monkeypatch.setattr(datasets, "is_caching_enabled", lambda: False)
    monkeypatch.setattr("trl_tldr.data.loading._BATCH_ROWS", 4)
    monkeypatch.setattr("trl_tldr.data.encoding.REMEMBERED_PROMPTS", 5)
    monkeypatch.setattr(RowEncoder, "encode", encode)

    assert load() == whole and 5 < max(held) <= 9
