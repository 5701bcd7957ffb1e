"""`follows_instructions` gives IFEval's verdicts, on rows in any of their usual layouts."""

import gzip
import json
import os
from functools import partial
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import tiny_chat

from trl_tldr.data.config import DataConfig
from trl_tldr.data.loading import load_with_keys
from trl_tldr.errors import UserError
from trl_tldr.rewards import follows_instructions, instruction_verdicts
from trl_tldr.rewards.constraints import CONSTRAINTS
from trl_tldr.rewards.prose import count_sentences
from trl_tldr.rewards.scorers import FunctionReward
from trl_tldr.rollouts.episode import columns_of

ENGLISH = "the weather was fine, and they walked through the whole of the old town together"
GERMAN = "das wetter war schön, und sie gingen zusammen durch die ganze alte stadt"
# For each kind: its arguments, a response that meets it, and some that do not.
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_relation": "at least", "capital_frequency": 2},
        "I'm at NASA.",
        "A Well-KNOWN 42.",
    ),
    "change_case:english_capital": ({}, ENGLISH.upper(), ENGLISH.title(), "ЭТО НЕ АНГЛИЙСКИЙ ЯЗЫК"),
    "change_case:english_lowercase": ({}, ENGLISH, ENGLISH.capitalize(), GERMAN, "42"),
    "combination:repeat_prompt": ({"prompt_to_repeat": "Name a cat. "}, " name a cat.\nTom", "Sure. Name a cat."),
    "combination:two_responses": ({}, "a\n******\nb\n******", "a ****** a", "a ****** b ****** c", "a *** b"),
    "detectable_content:number_placeholders": ({"num_placeholders": 2}, "[name] at [place]", "[[name]] [a\nb]"),
    "detectable_content:postscript": ({"postscript_marker": "P.S."}, "Bye.\np. s. Call me", "Bye.\nPASS"),
    "detectable_format:constrained_response": ({}, "Well. My answer is maybe.", "my answer is yes."),
    "detectable_format:json_format": ({}, '```json\n{"a": [1]}\n```', "{'a': 1}", 'Here: {"a": 1}'),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Day", "num_sections": 2},
        "Day 1: go\nDay 2: stay",
        "Day 1: go\nDAY 2: stay\nDay three",
    ),
    "detectable_format:number_bullet_lists": ({"num_bullets": 2}, "**Do**\n* a\n  - b", "* a\n* b\n* c", "* a * b"),
    "detectable_format:number_highlighted_sections": ({"num_highlights": 2}, "*a* **b**", "**a** * *", "*a* *b\nc*"),
    "detectable_format:title": ({}, "See <<Joy>>", "<< >>", "<<Joy\n>>", ">>Joy<<"),
    "keywords:existence": ({"keywords": ["cat", "C++"]}, "Cats like c++", "Cats like C"),
    "keywords:forbidden_words": ({"forbidden_words": ["as", "c++"]}, "It has a cat", "As if", "In C++ too"),
    "keywords:frequency": ({"keyword": "war", "relation": "less than", "frequency": 2}, "War", "War and wars"),
    "keywords:letter_frequency": ({"letter": "#", "let_relation": "at least", "let_frequency": 2}, "#a #b", "#a"),
    "language:response_language": ({"language": "de"}, GERMAN, ENGLISH),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "then"},
        'First.\n\n"Then, more."',
        "Then.\n\nFirst.",
        "First.\n\nThen.\n\nLast.",
    ),
    "length_constraints:number_paragraphs": ({"num_paragraphs": 2}, "a\n***\nb\n***", "a\n\nb", "a *** *** b"),
    "length_constraints:number_sentences": ({"relation": "less than", "num_sentences": 2}, "Dr. Li came.", "Go! Now"),
    "length_constraints:number_words": ({"relation": "at least", "num_words": 3}, "It's here", "Two - words"),
    "punctuation:no_comma": ({}, "None here; really.", "1,000"),
    "startend:end_checker": ({"end_phrase": "Any questions?"}, '"Done. any questions?"\n', "Any questions? Bye."),
    "startend:quotation": ({}, ' "Hello"\n', '"', '"Hello".'),
}
KINDS = ["punctuation:no_comma", "keywords:forbidden_words", "length_constraints:number_words"]
KWARGS = [{}, {"forbidden_words": ["as"]}, {"relation": "less than", "num_words": 4}]


def published(name):
    if not (data := os.environ.get("TRL_TLDR_DATA")):
        pytest.skip("set TRL_TLDR_DATA to the folder of real data")
    with gzip.open(Path(data, f"{name}.jsonl.gz")) as lines:
        return [json.loads(line) for line in lines]


@pytest.mark.parametrize("kind", CONSTRAINTS)
def test_each_kind_tells_a_response_that_meets_it_from_near_misses_and_from_none(kind):
    arguments, good, *bad = CASES[kind]
    responses = [good, *bad, "", " \n"]

    verdicts = [instruction_verdicts(response, [kind], [arguments]) for response in responses]

    assert verdicts == [[True]] + [[False]] * (len(responses) - 1)


@pytest.mark.parametrize(
    ("text", "count"),
    [("Pi is 3.14. Really?! Yes", 3), ('"Stop." Mr. J. Doe left... and ran.', 2), ("On the 3. day we left.", 1)],
)
def test_sentences_are_counted_as_a_reader_would(text, count):
    assert count_sentences(text) == count


@pytest.mark.parametrize(
    ("options", "scores"),
    [({}, [1, 2 / 3, 0]), ({"require_all": True}, [1, 0, 0]), ({"loose": True}, [1, 1, 0])],
)
def test_the_score_is_the_share_met_in_a_chat_or_in_plain_text(options, scores):
    texts = ["It has rained", "Sure,\nit rained", "Wet, as it was"]
    chats = [[{"role": "assistant", "content": text}] for text in texts]

    assert follows_instructions(texts + chats, [KINDS] * 6, [KWARGS] * 6, **options) == scores * 2


def test_the_loose_check_also_drops_the_last_line_and_asterisks():
    response, kinds = '**"Hello"**\nAnything else?', ["startend:quotation"]

    assert [instruction_verdicts(response, kinds, [{}], loose=loose) for loose in (False, True)] == [[False], [True]]


def test_reasoning_is_no_part_of_the_response():
    kind = "length_constraints:nth_paragraph_first_word"
    arguments, good, *_ = CASES[kind]
    responses = [f"<think>So.</think>\n\n{good}", f"So.</think>\n\n{good}", good]

    assert follows_instructions(responses, [[kind]] * 3, [[arguments]] * 3, [False, True, True]) == [1, 1, 0]


@pytest.mark.parametrize(("word", "response"), [("cafe\u0301", "A caf\xe9"), ("caf\xe9", "A cafe\u0301")])
def test_both_spellings_of_an_accent_are_one(word, response):
    kinds, kwargs = ["keywords:existence", "startend:end_checker"], [{"keywords": [word]}, {"end_phrase": word}]

    assert instruction_verdicts(response, kinds, kwargs) == [True, True]


def test_a_row_without_instructions_is_not_scored():
    assert follows_instructions(["a"] * 3, [[], None, ""], [[], None, ""]) == [None] * 3


@pytest.mark.parametrize("option", ["require_all", "loose", "skip_invalid"])
def test_an_option_that_is_not_true_or_false_is_refused_before_training_too(option):
    reward = partial(follows_instructions, **{option: "no"})
    row = {"prompt": "Describe rain.", "instruction_id_list": KINDS, "kwargs": KWARGS}

    with pytest.raises(UserError, match=f"true or false for `{option}`"):
        FunctionReward("follows", 1.0, reward).check_examples([row])
    with pytest.raises(UserError, match=f"true or false for `{option}`"):
        reward(["a"], [KINDS], [KWARGS])


@pytest.mark.parametrize("unit", ["[", "<<", "*", "\n ", "a.", "\ud800"])
def test_a_collapsed_response_gets_its_verdicts(unit):
    met = instruction_verdicts("," + unit * 20_000, list(CASES), [case[0] for case in CASES.values()])

    assert len(met) == 25 and not dict(zip(CASES, met, strict=True))["punctuation:no_comma"]
    assert instruction_verdicts(unit * 20_000, ["detectable_format:json_format"], [{}]) == [False]


@pytest.mark.parametrize(
    "kwargs",
    [
        json.dumps(KWARGS),
        list(map(json.dumps, KWARGS)),
        pa.array([KWARGS]).to_pylist()[0],  # padded with nulls
        pa.array([KWARGS]).to_pandas()[0],  # and with arrays and floats
        [None, {"forbidden_words": "as"}, {"relation": "less than", "num_words": "4"}],
    ],
)
def test_every_layout_gives_the_same_verdicts(kwargs):
    assert instruction_verdicts("A cat has, sat", json.dumps(KINDS), kwargs) == [False, True, False]
    assert instruction_verdicts("As it has", KINDS, kwargs) == [True, False, True]


@pytest.mark.parametrize(
    ("kinds", "kwargs", "message"),
    [
        (["punctuation:no_commas"], [{}], "The nearest is 'punctuation:no_comma'"),
        (KINDS, KWARGS[:2], "has 3 entries and `kwargs` has 2"),
        (KINDS[2:], [{"relation": None, "num_words": 4}], "takes `relation`, `num_words`, and `kwargs` gives it `num_"),
        (KINDS[:1], [{"num_words": 4}], "takes no arguments"),
        (KINDS[2:], [{"relation": "at most", "num_words": 4}], "'less than' or 'at least'"),
        (KINDS[2:], [{"relation": "at least", "num_words": 4.5}], "a whole number"),
        (KINDS[1:2], [{"forbidden_words": []}], "a list of words"),
        (KINDS[1:2], [{"forbidden_words": "['as', 'of']"}], "a list of words"),
        (KINDS[1:2], [{"forbidden_words": "as, of"}], "a list of words"),
        (["language:response_language"], [{"language": "German"}], "one of af, ar"),
        ("['punctuation:no_comma']", [{}], "a list as JSON text"),
        (KINDS[:1], [[]], "must be a mapping"),
    ],
)
def test_a_row_that_cannot_be_checked_is_refused_by_its_prompt(kinds, kwargs, message):
    row = {"prompt": "Describe rain.", "instruction_id_list": kinds, "kwargs": kwargs}

    with pytest.raises(UserError, match=f"Describe rain.*{message}"):
        FunctionReward("follows", 1.0, follows_instructions).check_examples([row])


def test_skip_invalid_leaves_such_a_row_unscored_and_counts_it():
    reward, logged = partial(follows_instructions, skip_invalid=True), []

    FunctionReward("follows", 1.0, reward).check_examples([{"prompt": "a", "instruction_id_list": KINDS, "kwargs": []}])
    scores = reward(["Rain"] * 2, [KINDS] * 2, [[], KWARGS], log_metric=lambda _, value: logged.append(value))

    assert scores == [None, 1] and logged == [1, 0]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_a_files_rows_reach_the_reward_whole(tmp_path, suffix):
    table = pd.DataFrame({"prompt": ["Describe rain."], "instruction_id_list": [KINDS], "kwargs": [KWARGS]})
    for file in (tmp_path / f"train.{suffix}", tmp_path / f"validation.{suffix}"):
        if suffix == "csv":
            table.map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell)).to_csv(file, index=False)
        elif suffix == "parquet":
            table.to_parquet(file)
        else:
            table.to_json(file, orient="records", lines=True)

    rows, _ = load_with_keys("prompts", DataConfig(prompts=str(tmp_path), chat=True), tiny_chat.tokenizer(), "train")

    row = columns_of(rows[0])
    assert instruction_verdicts("As it has", row["instruction_id_list"], row["kwargs"]) == [True, False, True]


# IFEval's code counts a random letter in place of the `#` of 1122 and the `!` of 1129. 3456 and 3617 are answered with
# names in capitals, whose language is a matter of the detector's seed.
@pytest.mark.parametrize(
    ("mode", "misses"), [("strict", [1122, 1122, 1129, 1129, 3456]), ("loose", [1122, 1129, 3617])]
)
def test_the_verdicts_are_the_published_ones(mode, misses):
    rows, pairs = {row["key"]: row for row in published("ifeval/test")}, []
    for answer in published("ifeval/verdicts"):
        row = rows[answer["key"]]
        ours = instruction_verdicts(
            answer["response"], row["instruction_id_list"], row["kwargs"], loose=mode == "loose"
        )
        pairs += [(row["key"], own == theirs) for own, theirs in zip(ours, answer[mode], strict=True)]

    assert len(pairs) == 1664 and sorted(key for key, agree in pairs if not agree) == misses


def test_every_real_training_row_can_be_checked():
    rows = published("instructions/train") + published("instructions/validation")

    scores = follows_instructions(
        [""] * len(rows), *([row[key] for row in rows] for key in ("instruction_id_list", "kwargs"))
    )

    assert scores == [0] * 1273
