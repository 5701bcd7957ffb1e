import csv
import json
from pathlib import Path

import pytest
import tiny

from trl_tldr.data import DataConfig, load_comparisons, load_completions
from trl_tldr.data.loading import load_with_keys, read_comparisons
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError

RANKED = {"prompt": "w4", "responses": ["w5", "w6", "w7"]}


def config(source, rows, **settings):
    if not isinstance(rows, str):
        write_rows(Path("rows.jsonl"), rows)
    return DataConfig(**{source: rows if isinstance(rows, str) else "rows.jsonl"}, validation_fraction=0, **settings)


def feedback(rows, **settings):
    loaded, report = load_with_keys("feedback", config("feedback", rows, **settings), tiny.tokenizer(), "train")
    return [(row["completion"].strip(), row["label"]) for row in loaded], report


def pairs(rows, **settings):
    loaded, report = load_comparisons(config("comparisons", rows, **settings), tiny.tokenizer(), "train")
    numbers = [None if row.get("_ranking") is None else row["_ranking"] % 2**31 for row in loaded]
    return [
        (row["chosen"].strip(), row["rejected"].strip(), at) for row, at in zip(loaded, numbers, strict=True)
    ], report


def test_a_spreadsheet_of_typed_labels():
    good, bad = ["TRUE", "1", " Yes ", "👍", "👍🏿"], ["False", "0", "NO", "👎", "👎️"]
    lines = ["Prompt;Completion;Thumbs Up", ";;", *(f"w4;w5;{label}" for label in good + bad), "w4;;yes"]
    Path("thumbs.csv").write_text("\n".join(lines), encoding="utf-8-sig")

    rows, report = feedback("thumbs.csv", columns={"label": "thumbs up"})

    assert rows == [("w5", True)] * 5 + [("w5", False)] * 5
    assert report.dropped == {"empty completion": 1}


@pytest.mark.parametrize(
    ("last", "message"),
    [({"label": "maybe"}, "`label` is 'maybe'"), ({"label": 2}, "`label` is 2"), ({"label": None}, "`label` is empty")],
)
def test_any_other_label_is_refused_with_its_line(last, message):
    row = {"prompt": "w4", "completion": "w5", "label": True}

    with pytest.raises(UserError, match=f"line 2: the column {message}"):
        feedback([row, row | last])


def test_feedback_needs_labels():
    with pytest.raises(UserError, match="line 1: no column 'label'"):
        feedback([{"prompt": "w4", "completion": "w5"}])


def test_feedback_may_be_chats_pairs_or_verdicts():
    asked, said = [{"role": "user", "content": "w4"}], [{"role": "assistant", "content": "w5"}]
    rows = [{"prompt": asked, "completion": said, "label": "no"}, {"messages": asked + said, "label": 1}]
    rows += [{"prompt": "w4", "chosen": "w6", "rejected": "w7"}]
    rows += [{"prompt": "w4", "a": "w8", "b": "w9", "winner": winner} for winner in ("b", "tie")]

    found, report = feedback(rows)

    assert found == [("w5", False), ("w5", True), ("w6", True), ("w7", False), ("w9", True), ("w8", False)]
    assert report.dropped == {"tie": 2}


@pytest.mark.parametrize("label", ["👎", "No"])
def test_sft_imitates_no_response_with_a_typed_bad_label(label):
    data = config("completions", [{"prompt": "w4", "completion": "w5", "label": label}])

    with pytest.raises(UserError, match="marks a response to avoid"):
        load_completions(data, tiny.tokenizer(), "train")


def test_rankings_by_order_scores_and_ranks_beside_a_pair():
    rows = [RANKED, RANKED | {"scores": [1, 2.5, 1]}, RANKED | {"ranks": ["3", 1, None]}]
    rows += [{"prompt": "w4", "chosen": "w8", "rejected": "w9"}, RANKED | {"responses": ["w5"]}]
    rows += [RANKED | {"responses": ["w5", " ", "w7"]}, RANKED | {"scores": None}]

    found, report = pairs(rows)

    assert found == [
        *[("w5", "w6", 0), ("w5", "w7", 0), ("w6", "w7", 0)],
        *[("w6", "w5", 1), ("w6", "w7", 1)],
        *[("w6", "w5", 2), ("w8", "w9", None), ("w5", "w7", 5)],
    ]
    assert report.dropped == {"tie": 1, "no score": 5, "fewer than two responses": 1, "empty completion": 2}


def test_a_table_of_rankings_with_columns_of_its_own():
    with open("ranked.csv", "w", newline="") as file:
        rows = [["Prompt", "Answers", "Stars"], [], ["w4", json.dumps(["w5", "w6"]), "[1, 4]"]]
        csv.writer(file, delimiter=";").writerows(rows)

    assert pairs("ranked.csv", columns={"responses": "answers", "scores": "stars"})[0] == [("w6", "w5", 0)]
    with pytest.raises(UserError, match="no column 'star'"):
        pairs("ranked.csv", columns={"responses": "answers", "scores": "star"})


def test_a_judge_gets_a_rankings_ties_as_votes():
    votes, _ = read_comparisons(config("comparisons", [RANKED | {"scores": [1, 2, 1]}]), "train", with_ties=True)

    assert [vote["winner"] for vote in votes] == ["a", "tie", "a"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores": [1, 2]}, "`scores` has 2 entries for 3 responses"),
        ({"scores": [1, 2, "good"]}, "`scores` holds 'good'"),
        ({"scores": [1, 2, 3], "ranks": [1, 2, 3]}, "the row has both `scores` and `ranks`"),
        ({"reward": [1, 2, 3]}, "the column `reward` seems to rate the responses"),
        ({"Ratings": [1, 2, 3]}, "the column `ratings` seems to rate the responses"),
        ({"responses": [{"text": "w5", "score": 1}] * 2}, "`responses` holds .* must be text or messages"),
        ({"responses": "w5 | w6"}, ".* is not valid JSON"),
    ],
)
def test_a_malformed_ranking_is_refused_with_its_line(changes, message):
    with pytest.raises(UserError, match=f"line 2: {message}"):
        pairs([RANKED, RANKED | changes])


def test_rankings_of_two_files_stay_apart():
    def ranking_of(prompt):
        loaded, _ = load_comparisons(config("comparisons", [RANKED | {"prompt": prompt}]), tiny.tokenizer(), "train")
        return loaded[0]["_ranking"]

    assert ranking_of("w4") != ranking_of("w8")
