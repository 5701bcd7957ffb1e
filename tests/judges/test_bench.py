"""`bench`, against the stand-in server."""

import random
import re
from pathlib import Path

import pandas as pd
import pytest
import tiny_chat
from chat_server import answers_in, prefers_good
from tiny_runs import rows

from trl_tldr.cli import main
from trl_tldr.data.fastchat import read_battles, read_questions
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.bench import bench_metrics

BENCH = ["--questions", "question.jsonl", "--judge", "openai:judge"]
CATEGORIES = {81: "writing", 111: "math", 121: "coding"}


def answers(model, turns_of):
    return [{"question_id": n, "model_id": model, "choices": [{"index": 0, "turns": turns_of(n)}]} for n in CATEGORIES]


@pytest.fixture(autouse=True)
def files(server):
    questions = [{"question_id": n, "category": own, "turns": [f"Q{n}", "Again"]} for n, own in CATEGORIES.items()]
    write_rows(Path("question.jsonl"), questions)
    write_rows(Path("reference_answer.jsonl"), answers("gpt-4", lambda n: ["right once", "right twice"])[1:2])

    def respond(text):
        if not (shown := answers_in(text)):
            return "good" if text == "Again" else f"poor {text}"
        return (
            prefers_good(text) if len(shown) == 2 else f"[[{9 if 'good' in shown[0] else 3 if 'Q81' in text else 1}]]"
        )

    server.respond = respond


def test_both_turns_are_answered_and_graded_and_fastchat_can_read_the_files(server, printed_json):
    planned = printed_json("bench", "openai:model", *BENCH, "--dry-run")["calls"]

    figures = printed_json("bench", "openai:model", *BENCH)

    means = {name: own["mean"] for name, own in figures["groups"].items()}
    assert means == {"all": 32 / 6, "turn 1": 5 / 3, "turn 2": 9, "coding": 5, "math": 5, "writing": 6}
    assert figures["no_reference"] == 1 and planned == len(server.requests) == 12
    asked = {r["messages"][0]["content"]: r for r in server.requests if len(r["messages"]) == 3}
    assert [m["content"] for m in asked["Q81"]["messages"]] == ["Q81", "poor Q81", "Again"]
    assert (asked["Q81"]["temperature"], asked["Q111"]["temperature"]) == (0.7, 0)
    [second] = [text for r in server.requests if "right twice" in (text := r["messages"][0]["content"])]
    assert re.search("last turn.*Q111.*poor Q111.*Again.*good.*right once.*Again.*right twice", second, re.S)
    saved = pd.read_json("bench/model_judgment/judge_single.jsonl", lines=True)
    assert saved.groupby(["model", "turn"]).score.mean().to_dict() == {("model", 1): 5 / 3, ("model", 2): 9}
    assert printed_json("bench", "bench/model_answer/model.jsonl", *BENCH) == figures and len(server.requests) == 12


def test_after_a_failure_only_the_rest_is_asked(server):
    respond, server.intercept = server.respond, lambda r: (500, {}) if r["messages"][0]["content"] == "Q121" else None
    assert main(["bench", "openai:model", *BENCH, "--retries", "0"]) == 1
    server.respond, server.intercept, server.requests = respond, lambda _: None, []

    assert main(["bench", "openai:model", *BENCH]) == 0 and len(server.requests) == 2 + 6


def test_two_models_are_compared_on_whole_conversations_and_the_arena_reads_that(printed_json):
    write_rows(Path("ours.jsonl"), answers("ours", lambda n: ["plain", "good"]))
    write_rows(Path("theirs.jsonl"), answers("theirs", lambda n: ["good" if n == 81 else "plain", "plain"]))

    groups = printed_json("bench", "ours.jsonl", "--against", "theirs.jsonl", *BENCH)["groups"]

    assert (groups["turn 1"]["mean"], groups["turn 2"]["mean"]) == (1 / 3, 2.5 / 3)
    models = printed_json("audit", "arena", "bench/model_judgment/judge_pair.jsonl")["models"]
    assert 10 ** ((models["ours"]["rating"] - models["theirs"]["rating"]) / 400) == pytest.approx(3.5 / 2.5)


def test_a_local_model_answers_and_a_second_models_rows_join_the_first(printed_json):
    tiny_chat.save_model("local")
    assert main(["bench", "openai:model", *BENCH]) == 0

    figures = printed_json("bench", "local", *BENCH, "--answer-tokens", "3")

    assert figures["unfinished"] == 6 and len(rows("bench/model_answer/local.jsonl")) == 3
    assert [row["model"] for row in rows("bench/model_judgment/judge_single.jsonl")] == ["model"] * 6 + ["local"] * 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["reference_answer.jsonl", *BENCH], "lacks an answer to question 81"),
        (["openai:model", "--against", "openai:model", *BENCH], "Both models go by"),
        (["openai:model", *BENCH, "--judge", "openai:second"], "cannot grade one answer"),
        (["openai:model", *BENCH, "--questions", "reference_answer.jsonl"], "line 1: `turns` is null"),
    ],
)
def test_mistakes_cost_no_call(server, arguments, message, capsys):
    assert main(["bench", *arguments]) == 2 and message in capsys.readouterr().err and not server.requests


def test_a_spreadsheets_headers_and_ids_read_as_fastchats():
    Path("votes.csv").write_text("Question Id,Model A,Model B,Winner\n81.0,x,y,model_b\n")
    write_rows(Path("asked.jsonl"), [{"question_id": 81.0, "turns": ["Why?"]}])

    assert read_battles(Path("votes.csv")) == [{"a": "x", "b": "y", "winner": "b", "prompt": "81"}]
    assert read_questions(Path("asked.jsonl"))[0].id == 81


def test_a_verdict_over_both_orders_counts_in_the_arena_whatever_each_order_said():
    row = {"model_1": "x", "model_2": "y", "g1_winner": "model_1", "g2_winner": "model_2", "winner": "a"}
    write_rows(Path("judged.jsonl"), [row])

    assert read_battles(Path("judged.jsonl"))[0]["winner"] == "a"


def test_answers_that_are_all_refused_are_not_sent_to_the_judge(server, capsys):
    server.intercept = lambda request: (400, {"error": {"message": "too large"}}) if request["model"] == "m" else None

    assert main(["bench", "openai:m", *BENCH, "--answer-tokens", "5000"]) == 2

    assert "too large" in capsys.readouterr().err and all(one["model"] == "m" for one in server.requests)


def test_references_that_are_named_serve_every_category(server):
    write_rows(Path("mine.jsonl"), answers("me", lambda n: [f"truth {n}", "again"]))

    assert main(["bench", "openai:m", *BENCH, "--references", "mine.jsonl"]) == 0

    assert any("truth 81" in request["messages"][-1]["content"] for request in server.requests)


@pytest.mark.parametrize("questions", [5, 10, 80])
def test_the_interval_of_skewed_grades_covers(questions):
    draw, covered = random.Random(0), 0
    for _ in range(300):
        grades = draw.choices([10, 9, 8, 2], [0.4, 0.35, 0.15, 0.1], k=questions)
        made = [{"question_id": n, "turn": 1, "category": "c", "score": grade} for n, grade in enumerate(grades)]
        low, high = bench_metrics(made)["all"]["interval"]
        covered += low <= 8.55 <= high

    assert covered >= 0.92 * 300
