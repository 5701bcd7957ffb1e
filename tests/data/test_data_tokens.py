import json
import random

import pytest
from data_helpers import (
    PROMPT,
    PROMPT_ID,
    ROW,
    CountingTokenizer,
    comparisons,
    ids,
    pythia,
    raw_pair,
    sentencepiece_style,
    summaries,
)

from trl_tldr.errors import UserError


@pytest.mark.parametrize(
    ("prompt", "completion", "leading_space", "expected"),
    [
        ("Q:", "Hi", True, " Hi"),
        ("Q:", "Hi", False, "Hi"),
        ("Q:", " Hi", True, " Hi"),
        ("Q:", " Hi", False, " Hi"),
        ("Q:\n", "Hi", True, "Hi"),
    ],
)
def test_a_space_is_added_only_where_the_texts_touch(tmp_path, prompt, completion, leading_space, expected):
    [row], _ = summaries(tmp_path, [{"prompt": prompt, "completion": completion}], leading_space=leading_space)

    assert (row["completion"], row["completion_ids"]) == (expected, [*ids(expected), 0])


def test_eos_can_be_left_off(tmp_path):
    assert summaries(tmp_path, [ROW], append_eos=False)[0][0]["completion_ids"] == ids(" Loud cat.")


def test_a_tokenizer_without_eos_is_refused(tmp_path):
    tokenizer = CountingTokenizer()
    tokenizer.eos_token_id = None

    with pytest.raises(UserError, match="no EOS token"):
        summaries(tmp_path, [ROW], tokenizer=tokenizer)


@pytest.mark.parametrize("make_tokenizer", [pythia, sentencepiece_style])
@pytest.mark.parametrize("leading_space", [True, False])
def test_prompt_and_completion_ids_join_to_those_of_the_joined_text(tmp_path, make_tokenizer, leading_space):
    tokenizer, rng = make_tokenizer(), random.Random(0)
    pieces = ["cat", " cat", " sings", "Loud", " ", "\n", "\n\n", ":", ".", ")", "12", "'s"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(3, 30))) for _ in range(600)]
    rows = [{"prompt": a, "completion": b} for a, b in zip(texts[::2], texts[1::2], strict=True)]

    data, _ = summaries(tmp_path, rows, tokenizer=tokenizer, leading_space=leading_space)

    bos = [1] if tokenizer is sentencepiece_style() else []
    compared = 0
    for row in data:
        alone, joined = tokenizer(
            [row["prompt"], row["prompt"] + row["completion"]], add_special_tokens=False
        ).input_ids
        assert row["prompt_ids"] == bos + alone
        if joined[: len(alone)] == alone:
            assert row["prompt_ids"] + row["completion_ids"] == [*bos, *joined, tokenizer.eos_token_id]
            compared += 1
    assert compared > 150


@pytest.mark.parametrize("make_tokenizer", [pythia, sentencepiece_style])
def test_a_token_that_would_span_the_joint_changes_neither_text(tmp_path, make_tokenizer):
    tokenizer = make_tokenizer()

    [row], _ = summaries(tmp_path, [{"prompt": "cat :", "completion": ")"}], tokenizer=tokenizer, leading_space=False)

    assert row["completion_ids"] == tokenizer.convert_tokens_to_ids([")", tokenizer.eos_token])


def test_a_special_token_string_stays_text_and_is_counted(tmp_path):
    rows = [ROW, ROW | {"summary": "a<|endoftext|>b"}, ROW | {"post": "c<|endoftext|>"}]

    data, report = summaries(tmp_path, rows)

    assert all((row["prompt_ids"] + row["completion_ids"]).count(0) == 1 for row in data)
    assert pythia().decode(data[1]["completion_ids"][:-1]) == " a<|endoftext|>b"
    assert report.notes == {"special token as text": 2}
    assert ids("<|endoftext|>") == [0], "the caller's tokenizer is unchanged"


def test_a_special_token_in_the_template_is_refused(tmp_path):
    with pytest.raises(UserError, match="special token"):
        summaries(tmp_path, [ROW], template="<|endoftext|>{post}")


def test_a_post_is_tokenised_once_however_many_pairs_share_it(tmp_path):
    tokenizer = CountingTokenizer()

    comparisons(tmp_path, [raw_pair(f" Cat {n}.") for n in range(1100)], tokenizer=tokenizer)

    assert sum(PROMPT_ID["title"] in text for batch in tokenizer.batches for text in batch) == 1
    assert len(tokenizer.batches) < 20


def test_a_completion_over_its_limit_is_dropped_and_eos_counts(tmp_path):
    three, four = " a b", " a b c"

    data, report = summaries(
        tmp_path, [ROW | {"summary": three}, ROW | {"summary": four}], max_completion_length=3, max_comparison_length=1
    )
    pairs, pair_report = comparisons(
        tmp_path,
        [raw_pair(three, " a"), raw_pair(four, " a"), raw_pair(" a", four)],
        max_completion_length=1,
        max_comparison_length=3,
    )

    assert list(data["completion"]) == list(pairs["chosen"]) == [three]
    assert report.dropped == {"completion over max_completion_length": 1}
    assert pair_report.dropped == {"completion over max_comparison_length": 2}


def test_a_split_with_no_rows_left_gives_the_reasons(tmp_path):
    with pytest.raises(UserError, match=r"no train rows left.*max_completion_length \(1\), empty prompt \(1\)"):
        summaries(tmp_path, [ROW, ROW | {"post": ""}], max_completion_length=1)


def test_the_report_describes_the_kept_rows(tmp_path):
    lengths = [*range(2, 21), 41, 99]

    _, report = summaries(tmp_path, [ROW | {"summary": " a" * (n - 1)} for n in lengths], max_completion_length=50)

    saved = json.loads(json.dumps(report.to_dict()))
    assert saved["lengths"]["completion"] == {"min": 2, "median": 11.5, "mean": 12.5, "p95": 20, "max": 41}
    assert saved["lengths"]["prompt"]["max"] == len(ids(PROMPT))
    assert "read 21, kept 20, shortened 0, dropped 1" in str(report)
    assert "completion tokens: min 2, median 11.5, mean 12.5, p95 20, max 41" in str(report)
