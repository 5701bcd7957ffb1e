import random

import pytest
from data_helpers import PROMPT_ID, REDDIT, ROW, CountingTokenizer, ids, pythia, read_jsonl, real_data, summaries

from trl_tldr.data import DataConfig, encode_prompt
from trl_tldr.errors import UserError

LONG = "One two three.\nFour five six.\nSeven eight nine."  # four tokens a line, and one for each newline


def paper_loop(fields, limit):
    """The paper's rule, one cut at a time."""
    post = fields["post"]
    while len(found := ids(REDDIT.format(**fields | {"post": post}))) > limit:
        assert post
        post = post[: post.rfind("\n")]
    return found, post != fields["post"]


def prompt_text(fields, **settings):
    return pythia().decode(encode_prompt(DataConfig(**settings), pythia(), fields)[0])


def test_paragraph_truncation_equals_the_papers_loop_on_random_posts():
    rng = random.Random(0)
    words = [
        " the",
        " unbelievable",
        " internationalisation",
        " I'm",
        ".",
        "...",
        " ",
        "    ",
        " 2024",
        " é",
        "🙂",
        "?",
    ]
    for _ in range(150):
        breaks = ["\n", "\n\n", " \n"] * rng.randint(0, 1)
        fields = PROMPT_ID | {"post": "x" + "".join(rng.choices(words + breaks, k=rng.randint(1, 45)))}
        limit = rng.randint(26, 60)

        assert encode_prompt(DataConfig(max_query_length=limit), pythia(), fields) == paper_loop(fields, limit)


def test_paragraph_truncation_equals_the_papers_loop_on_real_posts():
    for row in read_jsonl(real_data("tldr/validation.jsonl"))[:40]:
        for fields, limit in [(row, 200), (row | {"post": row["post"].replace("\n", " ")[:400]}, 110)]:
            assert encode_prompt(DataConfig(max_query_length=limit), pythia(), fields) == paper_loop(fields, limit)


@pytest.mark.parametrize(
    ("truncation", "limit", "kept"),
    [
        ("paragraph", 15, LONG),
        ("paragraph", 14, "One two three.\nFour five six."),
        ("paragraph", 9, "One two three."),
        ("paragraph", 3, "One two"),
        ("token", 13, "One two three.\nFour five six.\nSeven eight"),
        ("drop", 15, LONG),
    ],
)
def test_each_rule_keeps_what_it_says(truncation, limit, kept):
    settings = {"template": "{text} A", "truncation": truncation, "max_query_length": limit}
    settings |= {} if truncation == "drop" else {"truncate_column": "text"}

    assert prompt_text({"text": LONG}, **settings) == kept + " A"


def test_shortened_and_dropped_rows_are_counted(tmp_path):
    rows = [ROW, ROW | {"post": LONG * 9}, ROW | {"title": LONG * 9}]

    _, cut = summaries(tmp_path, rows, max_query_length=40)
    _, dropped = summaries(tmp_path, rows, max_query_length=40, truncation="drop")

    assert (cut.kept, cut.shortened, cut.dropped) == (2, 1, {"prompt over max_query_length": 1})
    assert (dropped.kept, dropped.shortened, dropped.dropped) == (1, 0, {"prompt over max_query_length": 2})


def test_encode_prompt_refuses_what_the_loaders_drop():
    with pytest.raises(UserError, match="does not fit `max_query_length`"):
        prompt_text(PROMPT_ID, max_query_length=5)


def test_only_the_field_that_is_named_is_cut():
    fields, settings = {"a": "Red.\nBlue.", "b": LONG}, {"template": "{a} | {b}", "max_query_length": 17}

    with pytest.raises(UserError, match="no field to cut"):
        prompt_text(fields, **settings)
    assert prompt_text(fields, **settings, truncate_column="b") == "Red.\nBlue. | One two three.\nFour five six."
    assert prompt_text(fields, **settings, truncate_column="a") == "Red. | " + LONG


def test_a_truncate_column_that_the_rows_template_lacks_is_refused():
    with pytest.raises(UserError, match="made of subreddit, title, post"):
        prompt_text(PROMPT_ID, truncate_column="article")


def test_a_field_used_twice_is_cut_in_both_places():
    text = prompt_text({"a": LONG}, template="{a} | {a}", truncate_column="a", max_query_length=12)

    assert text == "One two three. | One two three."


@pytest.mark.parametrize("post", [LONG * 9, "word " * 200])
def test_a_ready_made_prompt_in_the_papers_layout_is_cut_like_its_raw_row(post):
    fields = PROMPT_ID | {"post": post}

    found = encode_prompt(DataConfig(max_query_length=50), pythia(), {"prompt": REDDIT.format(**fields)})

    assert found == paper_loop(fields, 50)


@pytest.mark.parametrize("cue", ["\n\nTL;DR:", "\n\nTL;DR: ", "\n### Response\n", " Summary:"])
@pytest.mark.parametrize("truncation", ["paragraph", "token"])
def test_a_ready_made_prompt_keeps_its_instruction_some_text_and_its_cue(cue, truncation):
    text = prompt_text(
        {"prompt": "Be brief.\n\nText:\nword" + " word" * 99 + cue},
        max_query_length=30,
        truncation=truncation,
        truncate_column="prompt",
    )

    assert text.startswith("Be brief.\n\nText:\nword word word")
    assert text.endswith(cue)
    assert len(ids(text)) == 30


@pytest.mark.parametrize("unit", ["word ", "word\n", "x", "\n "])
@pytest.mark.parametrize("truncation", ["paragraph", "token"])
def test_a_huge_post_costs_no_more_tokenising_than_a_long_one(unit, truncation):
    def cost(size):
        tokenizer, config = CountingTokenizer(), DataConfig(max_query_length=64, truncation=truncation)
        found, shortened = encode_prompt(config, tokenizer, PROMPT_ID | {"post": "a" + unit * size})
        assert shortened and len(found) <= 64
        return tokenizer.characters

    assert cost(500_000) == cost(5_000) < 50_000


def test_a_post_of_very_long_tokens_that_fits_is_left_whole():
    fields = PROMPT_ID | {"post": "-" * 1000}

    assert encode_prompt(DataConfig(max_query_length=64), pythia(), fields) == (ids(REDDIT.format(**fields)), False)
