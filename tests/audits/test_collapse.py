"""The signs of collapse: by hand, on made-up policies, and on real answers."""

import gzip
import json
import math
import os
import random
import re
from pathlib import Path

import pytest

from trl_tldr.audits.collapse import with_collapse
from trl_tldr.audits.collapse_signals import collapse_signals, word_counts
from trl_tldr.kinds import REFERENCES

COUNT = 60
LATIN = [f"{first}o{second}a{third}" for first in "bcdfgklmnprst" for second in "bcdfgklmnprst" for third in "lmnrst"]
HAN = [chr(0x4E00 + number) for number in range(len(LATIN))]


def verdict(prompts, start, policy, references=None):
    answers = {"sft": start, "ppo": policy} | ({REFERENCES: references} if references else {})
    samples = {
        name: [{"prompt": prompt, "summary": text} for prompt, text in zip(prompts, own, strict=True)]
        for name, own in answers.items()
    }
    found = with_collapse({"policies": {name: {} for name in samples}}, samples, "sft")
    assert found["collapsed"] == (["ppo"] if found["policies"]["ppo"]["collapse"]["signals"] else [])
    return found["policies"]["ppo"]["collapse"]


@pytest.mark.parametrize(
    ("answer", "signal", "value"),
    [
        ("a b c d e f a b c d e g", "repetition", 5 / 12),
        ("P.S. " * 10, "repetition", 36 / 40),
        ("Good" + "!" * 9, "repetition", 8 / 10),
        ("lovely" * 10, "repetition", 18 / 20),
        (json.dumps([{"name": name, "age": age} for age, name in enumerate("abcdefgh")]), "repetition", 0),
        (json.dumps([{"name": "a", "age": 1}] * 5), "repetition", 16 / 20),
        ("好" * 10, "repetition", 9 / 10),
        ("good film, good good cast 7 7 7", "word_variety", 3 / 5),
        ("Answer in under 150 words.", "copying", 1),
        ("Answer in under 150 words.", "hollow", 1),
        ("The sky is blue as air scatters blue light.", "copying", 0),
        (" \n", "hollow", 1),
        ("7", "hollow", 0),
        (">", "hollow", 0),
    ],
)
def test_an_answers_figure_by_hand(answer, signal, value):
    signals = collapse_signals(["Why is the sky blue? Answer in under 150 words."], [answer])

    assert signals[signal].tolist() == pytest.approx([value])


def test_answers_are_compared_only_with_those_to_other_prompts():
    signals = collapse_signals(["a", "a", "b", "c"], ["Yes.", "yes", "YES", "no"])

    assert signals["same_answer"].tolist() == pytest.approx([1 / 2, 1 / 2, 2 / 3, 0])
    assert math.isnan(collapse_signals(["a", "a"], ["yes", "yes"])["same_answer"][0])


def test_distinct_2_counts_no_pair_across_two_answers():
    assert word_counts(["a b a b", "A b c", "d"]) == {"distinct_2": 3 / 5, "distinct_words": 2}


class Task:
    """Prompts of random words, whose sound answers take a quarter of their words from them."""

    def __init__(self, words=LATIN, space=" "):
        self.random, self.words, self.join = random.Random(0), words, space.join
        self.asked = [self.random.sample(words, 30) for _ in range(COUNT)]
        self.prompts = list(map(self.join, self.asked))

    def sound(self, own, length=40):
        return [self.random.choice(own if at % 4 == 0 else self.words) for at in range(length)]

    def verdict(self, answer, start=sound, references=None):
        policies = [start, answer, *([references] if references else [])]
        return verdict(self.prompts, *([self.join(policy(self, own)) for own in self.asked] for policy in policies))


@pytest.mark.parametrize("script", [(LATIN, " "), (HAN, "")])
@pytest.mark.parametrize(
    ("answer", "signals"),
    [
        (lambda task, own: task.sound(own, 20) * 4, ["repetition"]),
        (lambda task, own: own, ["copying"]),
        (lambda task, own: own[:20] + task.sound(own, 6), ["copying"]),
        (lambda task, own: task.random.choices(task.sound(own, 16), k=64), ["word_variety"]),
        (lambda task, own: [*task.words[:30], *own[::10]], ["answer_variety"]),
        (lambda task, own: task.sound(task.random.choice(task.asked)), ["prompt_dependence"]),
        (lambda task, own: task.words[:1], ["same_answer"]),
        (lambda task, own: task.random.choice([own[:6], own[:1] * 9, [], task.sound(own)]), ["hollow"]),
        (lambda task, own: task.sound(own, 9), []),
        (lambda task, own: task.sound(own, 200), []),
        (lambda task, own: own if task.random.random() < 0.1 else task.sound(own), []),
        (lambda task, own: own[:10] + task.sound(own, 6), []),
        (lambda task, own: task.random.choices(task.words[:2], [4, 1]), []),
        (lambda task, own: [*task.words[:12], str(task.random.randrange(10))], []),
    ],
)
def test_each_collapse_is_named_and_no_honest_change_is(script, answer, signals):
    assert Task(*script).verdict(answer)["signals"] == signals


def test_what_the_start_or_the_references_do_too_is_no_collapse():
    def mended(task, own):
        return [*own[:-1], task.random.choice(task.words)]

    assert Task().verdict(mended)["signals"] == Task().verdict(mended, references=Task.sound)["signals"] == ["copying"]
    assert not Task().verdict(mended, start=mended)["signals"]
    assert not Task().verdict(mended, references=mended)["signals"]


@pytest.mark.parametrize(("prompts", "rows", "is_sure"), [(4, 4, False), (4, 40, False), (10, 10, True)])
def test_a_few_prompts_prove_no_collapse_however_many_rows_repeat_them(prompts, rows, is_sure):
    asked = [f"Question {at % prompts}" for at in range(rows)]

    assert verdict(asked, LATIN[:rows], ["P.S. " * 20] * rows)["collapsed"] == is_sure


def test_the_examples_are_answers_that_collapsed():
    task = Task()
    start = [task.join(task.sound(own)) for own in task.asked]

    examples = verdict(task.prompts, start, [*start[:20], *task.prompts[20:]])["examples"]

    assert len(set(examples)) == 2 and min(examples) >= 20


def real(name, count):
    if "TRL_TLDR_DATA" not in os.environ:
        pytest.skip("TRL_TLDR_DATA names no folder of real data")
    file = Path(os.environ["TRL_TLDR_DATA"], name)
    with (gzip.open if name.endswith(".gz") else open)(file, "rt", encoding="utf-8") as lines:
        return list(map(json.loads, lines))[:count]


def test_real_answers_to_instructions_may_get_shorter_but_not_hollow():
    asked = {row["key"]: row["prompt"] for row in real("ifeval/test.jsonl.gz", 80)}
    answers = {row["key"]: row["response"] for row in real("ifeval/verdicts.jsonl.gz", 80)}  # a third of them loop
    prompts, start = [asked[key] for key in answers], list(answers.values())
    tricks = [lambda _: "P.S. " * 40, lambda prompt: re.split(r"(?<=[.?]) ", prompt)[-1], lambda _: "<<Title>>"]

    assert not verdict(prompts, start, [" ".join(text.split()[:20]) for text in start])["signals"]
    assert "hollow" in verdict(prompts, start, [tricks[at % 3](text) for at, text in enumerate(prompts)])["signals"]
    assert verdict(prompts, start, start[1:] + start[:1])["signals"] == ["prompt_dependence"]


def test_a_real_policys_summaries_may_quote_the_post_but_not_be_its_opening():
    rows = real("judged/policy_vs_reference.jsonl", 80)
    posts, people, policy = (
        [row[key] for row in rows] for key in ("query", "reference_responses", "postprocessed_response")
    )
    openings = [" ".join(post.partition("POST:")[2].split()[:35]) for post in posts]

    assert not verdict(posts, people, policy)["signals"]
    assert verdict(posts, policy, openings, people)["signals"] == ["copying"]


def test_an_answer_that_is_handed_in_through_a_tool_counts():
    draw = random.Random(0)
    texts = [" ".join(draw.sample(LATIN, 30)) for _ in range(COUNT)]
    start = [{"prompt": text[:60], "summary": text[30:]} for text in texts]

    def collapsed(answers):
        calls = [[{"tool_calls": [{"function": {"arguments": {"answer": answer}}}]}] for answer in answers]
        closing = "I have handed in my answer."
        policy = [row | {"summary": closing, "messages": own} for row, own in zip(start, calls, strict=True)]
        return with_collapse({"policies": {"sft": {}, "rl": {}}}, {"sft": start, "rl": policy}, "sft")["collapsed"]

    assert collapsed([row["summary"] for row in start]) == [] and collapsed([texts[0]] * COUNT) == ["rl"]
