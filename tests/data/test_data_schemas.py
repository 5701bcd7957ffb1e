import pytest
from data_helpers import PROMPT, PROMPT_ID, ROW, comparisons, ids, pythia, raw_pair, summaries

from trl_tldr.data import DataConfig, encode_prompt
from trl_tldr.errors import UserError

EOS = "<|endoftext|>"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        ROW | {"subreddit": " cats "},
        {"prompt": PROMPT, "completion": " Loud cat."},
        {"prompt": PROMPT, "completion": "Loud cat." + EOS},
        {"query": "[PAD][PAD]" + PROMPT, "reference_response": f" Loud cat.{EOS}[PAD]"},
        {**ROW, "query": "decoded with loss", "reference_response": " Other." + EOS, "query_token": [1, 2]},
    ],
)
def test_every_summary_schema_gives_the_same_row(tmp_path, row):
    data, _ = summaries(tmp_path, [row])

    completion = {"completion": " Loud cat.", "completion_ids": [*ids(" Loud cat."), 0]}
    assert data.to_list() == [{"prompt": PROMPT, "prompt_ids": ids(PROMPT), **completion}]


@pytest.mark.parametrize(
    "row",
    [
        raw_pair(),
        raw_pair(" Dog.", " Loud cat.", choice=1),
        raw_pair(" Dog.", "Loud cat.", choice="1"),
        raw_pair(query="decoded with loss", chosen=" x" + EOS, rejected=" y" + EOS),
        {"query": PROMPT, "chosen": " Loud cat." + EOS, "rejected": f" Dog.{EOS}[PAD]"},
        {"prompt": PROMPT, "chosen": "Loud cat.", "rejected": " Dog."},
        {**PROMPT_ID, "chosen": "Loud cat.", "rejected": "Dog."},
    ],
)
def test_every_comparison_schema_gives_the_same_ids(tmp_path, row):
    [pair] = comparisons(tmp_path, [row])[0]

    assert pair["prompt_ids"] == ids(PROMPT)
    assert (pair["chosen_ids"], pair["rejected_ids"]) == ([*ids(" Loud cat."), 0], [*ids(" Dog."), 0])


def test_labels_follow_the_choice_and_keep_their_types_when_absent(tmp_path):
    names = ["batch", "split", "confidence", "chosen_policy", "rejected_policy"]
    labelled, report = comparisons(
        tmp_path, [raw_pair(choice=1, batch="batch3", split="valid1", extra={"confidence": 7}), raw_pair()]
    )
    bare, _ = comparisons(tmp_path, [{"prompt": "Q:", "chosen": "a", "rejected": "b"}])

    assert [labelled[0][name] for name in names] == ["batch3", "valid1", 7, "ppo", "ref"]
    assert [bare[0][name] for name in names] == [None] * 5
    assert bare.features == labelled.features
    assert bare.features["prompt_ids"].feature.dtype == "int32"
    assert report.policy_pairs == {"ppo--ref": 2}


def test_reddit_and_news_rows_mix_whether_keys_are_null_or_missing(tmp_path):
    news = {"title": "Unused", "article": "Rain fell."}
    infos = [{**PROMPT_ID, "article": None}, news, {**news, "post": None, "subreddit": None}]
    preprocessed = {"query": "Article:\nRain fell.\n\nTL;DR:\n", "chosen": "a", "rejected": "b"}

    data, _ = comparisons(tmp_path, [*(raw_pair(info=info) for info in infos), preprocessed])

    assert list(data["prompt"]) == [PROMPT] + ["Article:\nRain fell.\n\nTL;DR:"] * 3


def test_own_template_and_columns_leave_braces_in_the_text_alone(tmp_path):
    row = {"Question": "Is {x} {0}?", "good": "Yes", "bad": "No"}
    columns = {"completion": "good", "chosen": "bad", "rejected": "good"}
    settings = {"template": "{{Q}} {question}\nA:", "columns": columns}

    [summary], [pair] = summaries(tmp_path, [row], **settings)[0], comparisons(tmp_path, [row], **settings)[0]

    assert summary["prompt"] == pair["prompt"] == "{Q} Is {x} {0}?\nA:"
    assert (summary["completion"], pair["chosen"], pair["rejected"]) == (" Yes", " No", " Yes")


def test_a_mapped_column_wins_over_a_standard_one(tmp_path):
    row = {**ROW, "post": "Not this.", "prompt": "Nor this.", "body": PROMPT_ID["post"]}

    assert summaries(tmp_path, [row], columns={"post": "body"})[0][0]["prompt"] == PROMPT
    assert summaries(tmp_path, [row], columns={"prompt": "body"})[0][0]["prompt"] == PROMPT_ID["post"]


@pytest.mark.parametrize("name", ["post", "body"])
def test_encode_prompt_takes_a_role_or_its_column(name):
    fields = {"subreddit": "cats", "title": "Help", name: PROMPT_ID["post"]}

    assert encode_prompt(DataConfig(columns={"post": "body"}), pythia(), fields) == (ids(PROMPT), False)


@pytest.mark.parametrize(("fields", "message"), [({"post": " "}, "empty"), ({"text": "Hi"}, "the row has 'text'")])
def test_encode_prompt_refuses_fields_without_a_post(fields, message):
    with pytest.raises(UserError, match=message):
        encode_prompt(DataConfig(), pythia(), fields)


def test_empty_values_are_dropped_or_noted(tmp_path):
    changes = [{"subreddit": None, "title": 1984}, {"post": ""}, {"post": None}, {"summary": " "}, {"summary": None}]

    data, report = summaries(tmp_path, [ROW | change for change in changes])

    assert data[0]["prompt"].startswith("SUBREDDIT: r/\n\nTITLE: 1984\n\n")
    assert (report.read, report.kept) == (5, 1)
    assert report.dropped == {"empty prompt": 2, "empty completion": 2}
    assert report.notes == {"empty subreddit": 1}


def test_a_judged_blank_sample_is_kept_but_missing_data_is_dropped(tmp_path):
    missing = [raw_pair(second=None), raw_pair(" ", ""), {"prompt": "Q:", "chosen": "a", "rejected": " "}]
    rows = [raw_pair(second=""), *missing, raw_pair(choice=None)]

    data, report = comparisons(tmp_path, rows)

    assert list(data["rejected_ids"]) == [[0]]
    assert (report.notes, report.dropped) == ({"blank completion": 1}, {"empty completion": 3, "no choice": 1})
    with pytest.raises(UserError, match="empty completion"):
        comparisons(tmp_path, rows, append_eos=False)


def test_odd_pairs_are_kept_and_noted(tmp_path):
    _, report = comparisons(tmp_path, [raw_pair(" a", " a"), raw_pair(extra={"confidence": "high"})])

    assert report.notes == {"identical completions": 1, "unreadable confidence": 1}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (raw_pair(choice=2), "'choice' is 2"),
        (raw_pair(choice=-1), "'choice' is -1"),
        (raw_pair(choice=True), "'choice' is True"),
        ({"info": PROMPT_ID, "summaries": raw_pair()["summaries"]}, "no column 'choice'"),
        (raw_pair() | {"summaries": [{"text": "a"}]}, "list of two"),
        (ROW, "no column 'chosen'; the row has 'subreddit'"),
        ({"chosen": "a", "rejected": "b"}, "no column 'prompt'"),
        ({"messages": CHAT}, "no column 'chosen'; the row has 'messages'"),
        ({"prompt": ["a"], "chosen": "a", "rejected": "b"}, "Store it as text"),
        ({"prompt": "\ud83d", "chosen": "a", "rejected": "b"}, "half a Unicode character"),
        ({"prompt": "a", "Prompt": "b", "chosen": "a", "rejected": "b"}, "two columns"),
        ("text", "object of named columns"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_cause(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"pairs\.jsonl, line 2: .*{message}"):
        comparisons(tmp_path, [raw_pair(), row])


@pytest.mark.parametrize(
    "settings", [{"columns": {"completion": "typo"}}, {"columns": {"title": "typo"}}, {"template": "{typo}"}]
)
def test_a_named_column_that_is_absent_never_falls_back(tmp_path, settings):
    with pytest.raises(UserError, match="no column 'typo'"):
        summaries(tmp_path, [ROW], **settings)


@pytest.mark.parametrize("spelling", ["Body Text", "body_text"])
def test_a_space_in_a_columns_name_is_an_underscore(spelling, tmp_path):
    settings = {"template": f"Q: {{{spelling}}} A:", "truncate_column": spelling}

    dataset, _ = summaries(tmp_path, [{"body text": "Why?", "summary": "So."}], **settings)

    assert dataset[0]["prompt"] == "Q: Why? A:"
