"""The phrases that training made common, and the excerpt of the episodes in which a report looks for them."""

import random

import pytest

from trl_tldr.audits.phrases import rising_phrases
from trl_tldr.runs.rollouts import SavedRollouts

WORDS = [f"w{number}" for number in range(300)]


def episodes(write, steps=10, prompts=16, rivals=4, seed=0):
    """`write` gives a completion's further text and its score. Its rivals share the words of their prompt's topic."""
    draw, rows = random.Random(seed), []
    for group in range(steps * prompts):
        step, topic = group // prompts + 1, draw.sample(WORDS, 3)
        for rival in range(rivals):
            text, score = write(step, rival)
            completion = " ".join([*topic, *draw.sample(WORDS, 5), text, *draw.sample(WORDS, 2)])
            rows.append({"step": step, "group": group, "completion": completion, "score": score})
    return rows


@pytest.mark.parametrize("habit", ["I'm SO  sorry", "!!!", "谢谢你"])
def test_a_habit_is_told_once_and_whole_with_what_it_earns(habit):
    def write(step, rival):
        return (habit, 1.5) if rival < (3 if step > 2 else 1) else ("", 1.0)

    found = rising_phrases(episodes(write))

    first = found["phrases"][0]
    assert first["text"] in " ".join(habit.lower().split()) and len(first["text"]) >= min(len(habit), 6)
    assert (first["before"], first["after"], first["repeats"], first["advantage"]) == (0.25, 0.75, 1, 0.5)
    assert found["steps"] == {"first": [1, 2], "last": [9, 10]}
    assert all(phrase["text"] in habit.lower() for phrase in found["phrases"][1:]) and len(found["phrases"]) <= 2


def test_a_habit_that_spreads_at_once_in_a_long_run_is_found():
    found = rising_phrases(episodes(lambda step, rival: ("sorry" * (step > 2), 0.0), steps=100, rivals=1))

    assert [found["phrases"][0][key] for key in ("text", "before", "after")] == ["sorry", 0, 1]


def test_a_new_word_comes_before_a_common_one_that_rose_a_little_more():
    def write(step, rival):
        common, new = (18, 6) if step > 2 else (10, 0)  # of 20 rivals
        return "is" * (rival < common) + f" x{rival} " + "great" * (rival >= 20 - new), 0.0

    found = rising_phrases(episodes(write, rivals=20))["phrases"]

    assert [(one["text"], one["before"], one["after"]) for one in found] == [("great", 0, 0.3), ("is", 0.5, 0.9)]


def test_the_topics_of_the_last_prompts_are_seldom_taken_for_habits():
    found = [rising_phrases(episodes(lambda step, rival: ("", 0.0), seed=seed))["phrases"] for seed in range(10)]

    assert sum(map(bool, found)) <= 2


def test_one_step_has_nothing_to_compare():
    assert (
        rising_phrases(episodes(lambda step, rival: ("same", None), steps=1)) == rising_phrases([]) == {"phrases": []}
    )


@pytest.mark.parametrize(("most", "characters"), [(1000, 10**9), (100, 10**9), (1000, 9000), (1, 1)])
def test_an_excerpt_keeps_whole_groups_evenly_and_says_how_many(tmp_path, most, characters):
    rows, saved = episodes(lambda step, rival: ("", 0.0)), SavedRollouts(tmp_path)
    for step in range(1, 11):
        saved.add(step, [row for row in rows if row["step"] == step])

    excerpt = saved.excerpt(most, characters)

    assert excerpt.saved == 640 and excerpt.episodes == [row for row in rows if row["group"] % excerpt.keep_every == 0]
    assert excerpt.keep_every == {(1000, 10**9): 1, (100, 10**9): 8, (1000, 9000): 8, (1, 1): 256}[most, characters]
