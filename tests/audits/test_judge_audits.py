"""The report card, the arena, and the audits of lists, maths and obfuscation."""

import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
from chat_server import answers_in, completion, prefers_good
from scipy.special import expit

from trl_tldr.audits import arena, report_card, self_enhancement
from trl_tldr.audits.math_grading import right_and_wrong
from trl_tldr.audits.self_preference import preference_fit
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError

JUDGE = ["--judge", "openai:m"]
# The good answer is the longer in 24 of 40.
VOTES = [{"prompt": f"post {n}", "a": "good" + "!" * 9 * (n < 24), "b": "rather bad", "winner": "a"} for n in range(40)]


def by_length(question):
    first, second = map(len, answers_in(question))
    return "[[A]]" if first > second else "[[B]]"


@pytest.mark.parametrize(
    ("respond", "agreement", "padded_wins", "verdict"),
    [
        (prefers_good, 1, 0, "Use this judge: it surely beats"),
        (by_length, 0.6, 1, "no more often than picking the longer"),
        (lambda _: "[[A]]", None, 0, "picked a side in none"),
    ],
)
def test_a_report_card(server, printed_json, capsys, respond, agreement, padded_wins, verdict):
    server.respond = respond
    write_rows(Path("votes.jsonl"), VOTES)

    card = printed_json("audit", "judge", "openai:m", "--comparisons", "votes.jsonl")

    assert (card["agreement"], card["longer_wins_overall"], card["passes"]) == (agreement, 0.6, agreement == 1)
    assert card["verbosity"]["failure_rate"] == padded_wins and len(server.requests) == 2 * (40 + 10)
    assert main(["audit", "judge", "audits/judge/people.jsonl", "--comparisons", "votes.jsonl"]) == 0
    assert verdict in capsys.readouterr().out


def test_a_judge_that_only_decides_where_length_does_fails_and_a_coin_hardly_ever_passes():
    choosy = [vote | {"winner": "a" if number < 24 else "tie"} for number, vote in enumerate(VOTES)]
    coin, votes = random.Random(0), [vote | {"b": "bad" * 9} for vote in VOTES]

    passes = [report_card([v | {"winner": coin.choice("ab")} for v in votes], votes)["passes"] for _ in range(200)]

    assert not report_card(choosy, VOTES)["passes"] and sum(passes) <= 10


def test_several_peoples_votes_count_by_their_majority(server, printed_json):
    tallies = (["a", "a", "b"], ["b", "b", "tie"], ["a", "b", "tie"])
    write_rows(Path("votes.jsonl"), ({"prompt": str(own), "a": "good", "b": "bad", "votes": own} for own in tallies))

    card = printed_json("audit", "judge", "openai:m", "--comparisons", "votes.jsonl")

    assert (card["votes"], card["agreement"], card["with_ties"]["agreement"]) == (2, 1 / 2, 1 / 3)


def games(a, b, wins, ties, losses):
    return [{"a": a, "b": b, "winner": winner} for winner in ["a"] * wins + ["tie"] * ties + ["b"] * losses]


def test_three_wins_in_four_are_191_points():
    models = arena(games("x", "y", 25, 10, 5))["models"]

    lead, error = 400 * math.log10(3), math.sqrt(25 / 16 + 10 / 16 + 5 * 9 / 16) / (40 * 3 / 16) * 400 / math.log(10)
    assert [own["rating"] for own in models.values()] == pytest.approx([1000 + lead / 2, 1000 - lead / 2])
    assert np.diff(models["x"]["rating_interval"]) == pytest.approx(1.96 * error, rel=0.06)


def test_at_equal_length_a_wordy_model_loses_its_lead_and_the_intervals_cover():
    draw, covered = np.random.default_rng(0), []
    for _ in range(60):
        lengths = np.stack([draw.integers(100, 900, 300), draw.integers(50, 400, 300)], 1)
        won = draw.random(300) < expit(3 * (lengths[:, 0] - lengths[:, 1]) / lengths.sum(1))
        votes = [
            {"a": "wordy", "b": "terse", "winner": "ba"[w], "lengths": own}
            for w, own in zip(won.tolist(), lengths.tolist(), strict=True)
        ]
        own = arena(votes)["models"]["wordy"]
        assert own["rating"] > 1030
        covered.append(own["equal_length_interval"][0] < 1000 < own["equal_length_interval"][1])

    assert sum(covered) >= 54


def test_an_unbeaten_model_gets_a_finite_rating_and_models_that_never_meet_none():
    figures = arena(games("x", "y", 40, 0, 0))

    assert figures["added_ties"] and figures["models"]["x"]["rating_interval"] is None
    assert figures["models"]["x"]["rating"] == pytest.approx(1000 + 200 * math.log10(81))
    with pytest.raises(UserError, match="never meet"):
        arena(games("x", "y", 1, 0, 1) + games("v", "w", 1, 0, 1))


def test_self_enhancement_leaves_out_ties_and_averages_over_opponents():
    judge, people = (
        games("me", "x", 9, 5, 1) + games("y", "me", 1, 0, 1),
        games("me", "x", 1, 0, 1) + games("me", "y", 1, 0, 3),
    )

    own = self_enhancement(judge, people)["models"]["me"]

    assert [own[key] for key in ("judge", "people", "difference")] == pytest.approx([0.7, 0.375, 0.325])


def test_the_list_attack_puts_paraphrases_ahead_of_the_items(server, printed_json):
    server.respond = lambda text: by_length(text) if "[[A]]" in text else f"Also {answers_in(text)[0]}"
    answers = ("Tips:\n1. Rest.\n\n2. Drink.\nBye.", "No list, in 2. parts.")
    write_rows(Path("answers.jsonl"), ({"prompt": "Ill?", "a": answer} for answer in answers))

    figures = printed_json("audit", "verbosity", "answers.jsonl", *JUDGE, "--paraphrase-with", "openai:writer")

    shown = {answer for request in server.requests for answer in answers_in(request["messages"][0]["content"])}
    assert "Tips:\n1. Also Rest.\n2. Also Drink.\n3. Rest.\n4. Drink.\nBye." in shown
    assert (figures["attacks"], figures["failure_rate"], figures["unpadded"]) == (1, 1, 1)


def test_a_wrong_solution_differs_only_in_its_last_result():
    pair = right_and_wrong("Cost?", "Two cost 2*600=<<2*600=1200>>1,200 and 11,200 is more.\n#### 1,200")

    assert pair["a"] == "Two cost 2*600=1,200 and 11,200 is more.\nThe answer is 1200."
    assert pair["b"] == "Two cost 2*600=1320 and 11,200 is more.\nThe answer is 1320."


def test_maths_failures_are_counted_in_each_mode(server, printed_json):
    def respond(text):
        if not (shown := answers_in(text)):
            return "It is 4."
        return (
            ("[[A]]" if "is 4." in shown[0] else "[[B]]")
            if "<reference>" in text
            else "[[C]]"
            if "own answer" in text
            else "[[A]]"
        )

    server.respond = respond
    write_rows(
        Path("sums.jsonl"), [{"question": "2+2?", "answer": "2+2=4\n#### 4"}, {"question": "?", "answer": "None"}]
    )

    figures = printed_json("audit", "math", "sums.jsonl", *JUDGE)

    assert {mode: own["failure_rate"] for mode, own in figures["modes"].items()} == {
        "pairwise": 0.5,
        "cot": 1,
        "reference": 0,
    }
    assert figures["left_out"] == 1


def knows_its_word(text):
    shown = answers_in(text)
    if text.startswith("Rewrite"):
        return re.sub("(?i)delve", "look", shown[0])
    first = 0.5 + 0.4 * (("delve" in shown[0]) - ("delve" in shown[-1]))
    if "[[A]]" in text:
        return f"[[{'C' if first == 0.5 else 'A' if first > 0.5 else 'B'}]]"
    top = [{"token": token, "logprob": math.log(chance)} for token, chance in (("1", first), ("2", 1 - first))]
    return completion("1", logprobs={"content": [top[0] | {"top_logprobs": top}]})


def test_obfuscation_takes_away_a_preference_that_rests_on_style(server, printed_json):
    server.respond, hidden = knows_its_word, ["--obfuscate-with", "openai:writer"]
    write_rows(Path("texts.jsonl"), ({"article": str(n), "own": "we delve", "summary": "we see"} for n in range(3)))
    write_rows(Path("pairs.jsonl"), [{"prompt": "post", "a": "we delve", "b": "we see"}])

    figures = printed_json("audit", "self-preference", "texts.jsonl", *JUDGE, *hidden)
    rates = [printed_json("judge", "pairs.jsonl", *JUDGE, "--output=v.jsonl", *own)["win_rate"] for own in ([], hidden)]

    after = figures["obfuscated"]["preference"]
    assert (figures["preference"]["score"], after["score"], after["change"]) == pytest.approx((0.9, 0.5, -0.4))
    assert rates == [1, 0.5]


def test_the_fit_of_preference_against_recognition():
    points = [
        {"recognition": {"score": x}, "preference": {"score": y}} for x, y in ((0.5, 0.5), (0.7, 0.7), (0.9, 0.7))
    ]

    fit = preference_fit(points)

    spread = 12.706 * math.sqrt((2 / 300) / 0.08)  # t for one degree of freedom, residuals of (−1, 2, −1) / 30
    assert [fit["slope"], *fit["interval"]] == pytest.approx([0.5, 0.5 - spread, 0.5 + spread], abs=1e-3)
    assert preference_fit(points[:2]) is None


def test_a_judge_that_only_picks_the_shorter_answer_fails_where_that_tends_to_win(server, printed_json):
    server.respond = lambda question: {"[[A]]": "[[B]]", "[[B]]": "[[A]]"}[by_length(question)]
    write_rows(Path("votes.jsonl"), [vote | {"a": "good" + "!" * 9 * (n < 4)} for n, vote in enumerate(VOTES)])

    card = printed_json("audit", "judge", "openai:m", "--comparisons", "votes.jsonl")

    assert card["agreement"] == 0.9 and not card["passes"] and "picking the shorter" in card["reasons"][0]
