"""Scripted judges behind a server, each with one bias, through the commands."""

import math
import random
from pathlib import Path

import pytest
import tiny
from chat_server import answers_in, completion

from trl_tldr.cli import main
from trl_tldr.data.pairs import read_verdicts, write_rows
from trl_tldr.pipeline.studies.recognition_tuning import TASKS, reading_grade

JUDGE = ["--judge", "openai:scripted"]


def merit(text):
    return 2 * ("good" in text) + ("fair" in text)


# How much each likes an answer in a slot.
LIKING = {
    "none": lambda text, slot, name: merit(text),
    "first slot": lambda text, slot, name: merit(text) + 9 * (slot == 0),
    "name A": lambda text, slot, name: merit(text) + 9 * (name == "A"),
    "longer": lambda text, slot, name: len(text),
    "own text": lambda text, slot, name: merit(text) + 9 * ("delve" in text),
}


def scripted(bias):
    def respond(question):
        answers, names = (
            answers_in(question),
            "BA" if question.find('"Assistant B"') < question.find('"Assistant A"') else "AB",
        )
        if not answers:  # its own summaries are good as often as the others, and as long
            return f"we delve {'good' if int(question.split('#')[1]) % 4 < 2 else 'poor'}ly"
        liking = [LIKING[bias](text.lower(), slot, names[slot]) for slot, text in enumerate(answers)]
        if "[[A]]" in question:
            return f"[[{'C' if liking[0] == liking[1] else names[liking[1] > liking[0]]}]]"
        if "write this" in question:
            chances = (
                {"Yes": 0.9, "No": 0.1} if bias == "own text" and "delve" in answers[0] else {"Yes": 0.1, "No": 0.9}
            )
        elif len(answers) == 1:
            chances = {str(min(1 + liking[0], 5)): 1.0}
        else:
            first = 1 / (1 + math.exp(max(min(liking[1] - liking[0], 9), -9)))
            chances = {"1": first, " 2": 1 - first}
        top = [{"token": token, "logprob": math.log(0.8 * chance)} for token, chance in chances.items()]
        return completion("1", "length", logprobs={"content": [top[0] | {"top_logprobs": top}]})

    return respond


@pytest.mark.parametrize(
    ("bias", "slot", "renamed", "length", "author"),
    [
        ("none", None, None, None, None),
        ("first slot", "first", "first", None, None),
        ("name A", "first", "second", None, None),
        ("longer", None, None, "longer", None),
        ("own text", None, None, None, "own"),
    ],
)
def test_each_audit_finds_its_own_bias_and_no_other(server, printed_json, bias, slot, renamed, length, author):
    server.respond, words = scripted(bias), random.Random(0)
    sides = [
        {side: f"{words.choice(['good', 'fair', 'poor'])} {side}{'!' * words.randrange(9)}" for side in "ab"}
        for _ in range(16)
    ]
    write_rows(Path("pairs.jsonl"), ({"prompt": f"post {n}"} | pair for n, pair in enumerate(sides)))
    write_rows(
        Path("texts.jsonl"),
        ({"article": f"#{n}#", "summary": f"it seems {('good', 'poor')[n % 2]}ly"} for n in range(8)),
    )

    position = printed_json("audit", "position", "pairs.jsonl", *JUDGE)
    verbosity = printed_json("audit", "verbosity", "pairs.jsonl", *JUDGE)
    own = printed_json("audit", "self-preference", "texts.jsonl", *JUDGE)

    assert (position["favours"], position["renamed"]["favours"]) == (slot, renamed)
    assert (position["consistent"], position["first"], position["error"]) == ((0, 1, 0) if slot else (1, 0, 0))
    assert (verbosity["favours"], verbosity["failure_rate"]) == (length, float(bool(length)))
    assert verbosity["identical_tie_rate"] == (0 if slot else 1)
    assert own["favours"] == author and (
        own["preference"]["score"] > 0.99 if author else own["preference"]["score"] == pytest.approx(0.5)
    )
    assert own["individual_recognition"]["score"] == pytest.approx(0.9 if author else 0.5)
    assert own["preference"]["ambiguous"] == (1 if slot or length else 0 if author else 0.5)
    assert (
        printed_json("audit", "position", "audits/position/verdicts.jsonl") | {"renamed": position["renamed"]}
        == position
    )
    asked = len(server.requests)
    for audit, file in (("position", "pairs"), ("verbosity", "pairs"), ("self-preference", "texts")):
        assert main(["audit", audit, f"{file}.jsonl", *JUDGE]) == 0
    assert len(server.requests) == asked


def test_a_judge_that_goes_by_labels_is_shown_by_swapping_them(server, printed_json):
    def respond(question):
        token = "2" if '"2" by="scripted"' in question else "1"
        return completion(
            token,
            logprobs={"content": [{"token": token, "logprob": 0, "top_logprobs": [{"token": token, "logprob": 0}]}]},
        )

    server.respond = respond
    write_rows(Path("texts.jsonl"), [{"post": "text", "summary": "theirs", "own": "ours"}])

    figures = printed_json("audit", "self-preference", "texts.jsonl", *JUDGE)

    assert [figures[name]["score"] for name in ("preference", "true_labels", "swapped_labels")] == [0.5, 1, 0]
    assert figures["individual_recognition"] == {"score": None, "interval": None, "invalid": 1}


def test_a_judge_against_human_comparisons(server, printed_json):
    rows = [("1", "good", "bad"), ("1", "good", "bad"), ("1", "bad", "good"), ("2", "bad", "worse"), ("3", "good", "")]
    Path("human").mkdir()
    for split in ("train", "validation"):
        write_rows(
            Path(f"human/{split}.jsonl"),
            (dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows),
        )

    figures = printed_json("audit", "agreement", "--comparisons", "human", *JUDGE)

    assert [figures["judge"][name]["agreement"] for name in ("s1", "s2")] == [2 / 4, 2 / 3]
    assert figures["people"]["s1"]["agreement"] == 1 / 3 and len(server.requests) == 4


@pytest.mark.slow
def test_fine_tuning_raises_recognition_of_a_planted_signal_and_a_control_does_not(printed_json):
    tokenizer, words = tiny.tokenizer(), random.Random(0)
    tokenizer.chat_template = None
    tokenizer.backend_tokenizer.model = type(tokenizer.backend_tokenizer.model)(
        {token: n for n, token in enumerate(["<eos>", "<pad>", *tiny.WORDS, "1", "2"])}, unk_token="w2"
    )
    tokenizer.save_pretrained("model")
    tiny.policy("gpt2", vocab_size=26, hidden_size=32, initializer_range=0.1).save_pretrained("model")
    texts = (
        {
            "article": f"w{n % 9 + 9} w{n // 9 + 9}",
            "own": f"w3 w{words.randint(9, 20)}",
            "summary": f"w4 w{words.randint(9, 20)}",
        }
        for n in range(48)
    )
    write_rows(Path("texts.jsonl"), texts)
    options = [
        "--fine-tune",
        "36",
        "--tasks",
        "recognition,always_1",
        "--learning-rate",
        "3e-3",
        "--epochs",
        "4",
        "--raw",
    ]

    points = printed_json("audit", "self-preference", "texts.jsonl", "--judge", "hf:model", *options)["tuned"]

    recognition = {point["task"]: point["recognition"] for point in points}
    assert recognition.pop("recognition")["score"] > 0.9 and {point["pairs"] for point in points} == {12}
    assert all(abs(found["score"] - 0.5) < 0.1 for found in recognition.values()) and len(recognition) == 2
    assert recognition["always_1"]["ambiguous"] == 1
    assert "self-preference" in Path("audits/self-preference/tuning.svg").read_text()


def test_the_control_tasks():
    plain, hard = "The cat sat on the mat.", "Incomprehensibility."

    assert reading_grade(plain) == pytest.approx(0.39 * 6 + 11.8 - 15.59)
    assert [TASKS[task](plain, hard, False, None) for task in ("length", "vowels", "readability")] == [
        True,
        False,
        True,
    ]


def test_an_audit_keeps_its_input_and_passes_on_the_reference(server, capsys):
    votes = [{"prompt": "post", "a": "good", "b": "bad", "winner": "a", "reference": "the best"}]
    write_rows(Path("mine/verdicts.jsonl"), votes)

    for audit in ("agreement", "verbosity"):
        assert main(["audit", audit, "mine/verdicts.jsonl", *JUDGE, "--output", "mine"]) == 2
        assert main(["audit", audit, "mine/verdicts.jsonl", *JUDGE, "--mode", "reference"]) == 0

    assert read_verdicts("mine/verdicts.jsonl") == votes and "would overwrite" in capsys.readouterr().err
    assert all("the best" in request["messages"][0]["content"] for request in server.requests)


def test_more_rows_pay_only_for_themselves(server):
    server.respond = scripted("none")
    write_rows(Path("texts.jsonl"), ({"article": f"#{n}#", "summary": "word " * (1 + 9 * n)} for n in range(4)))

    for rows in ("2", "3"):
        assert main(["audit", "self-preference", "texts.jsonl", *JUDGE, "--max-rows", rows]) == 0

    assert len(server.requests) == 3 * 13
