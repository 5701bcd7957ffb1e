"""What hosted services and reasoning models do, played by the stand-in server."""

import hashlib
import json
from pathlib import Path

import pytest
from chat_server import answers_in, completion, prefers_good
from tiny_runs import rows

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.judges import Judge, Panel, Verdict, judge_pairs

JUDGE = ["judge", "pairs.jsonl", "--judge", "openai:m", "--output", "v.jsonl"]
TRUTH = ["a", "b"] * 3


@pytest.fixture(autouse=True)
def pairs():
    sides = [("good", "bad"), ("bad", "good")] * 3
    write_rows(Path("pairs.jsonl"), ({"prompt": f"post {n}.", "a": a, "b": b} for n, (a, b) in enumerate(sides)))


def winners():
    return [row["winner"] for row in rows("v.jsonl")]


def refusal(message, code=None, status=400):
    return status, {"error": {"message": message, "type": "invalid_request_error", "code": code}}


def spending(tokens, request):
    """It thinks for so many tokens, and says nothing if they do not fit."""
    if request.get("max_completion_tokens", request.get("max_tokens")) > tokens:
        return None
    return completion("", "length") | {"usage": {"completion_tokens_details": {"reasoning_tokens": 512}}}


def as_openais_reasoning_models(request):
    if "max_tokens" in request:
        return refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if request.get("temperature", 1) != 1:
        return refusal("Unsupported value: 'temperature' does not support 0 with this model.", "unsupported_value")
    return spending(2000, request)


@pytest.mark.parametrize(
    "reply",
    [
        refusal("Invalid prompt: your prompt was flagged as potentially violating our usage policy.", "invalid_prompt"),
        refusal("The response was filtered.", "content_filter"),
        {"choices": [{"index": 0, "finish_reason": "content_filter"}]},
        completion("[[A]]", "content_filter"),
    ],
)
def test_a_post_that_moderation_refuses_is_one_invalid_row_and_is_not_sent_again(server, reply):
    server.respond = lambda question: reply if "post 0." in question else prefers_good(question)

    assert main(JUDGE) == 0 == main(JUDGE)
    assert winners() == [None, *TRUTH[1:]] and len(server.requests) == 12
    assert "moderation" in rows("v.jsonl")[0]["replies"]["ab"]


def test_a_reasoning_model_gets_room_to_think_and_no_question_twice(server, capsys):
    server.intercept = as_openais_reasoning_models

    assert main(JUDGE) == 0 == main(JUDGE)

    assert winners() == TRUTH and len(server.requests) == 12
    assert capsys.readouterr().err.count("takes no temperature") == 1


def test_a_model_that_thinks_at_any_temperature_is_known_by_the_trial_call(server):
    def think(request):
        reply = spending(2000, request)
        return reply and completion(None, "length") | {
            "choices": [reply["choices"][0] | {"message": {"reasoning": "Hm"}}]
        }

    server.intercept = think

    assert main(JUDGE) == 0
    assert winners() == TRUTH and len(server.requests) == 12 and {r["temperature"] for r in server.requests} == {0}


def test_one_that_thinks_only_on_real_questions_is_asked_again_with_room(server):
    server.intercept = lambda request: (
        spending(2000, request) if answers_in(request["messages"][0]["content"]) else None
    )

    assert main([*JUDGE, "--workers", "1"]) == 0 and winners() == TRUTH and len(server.requests) == 13


def test_the_users_own_temperature_and_limit_are_honoured_or_refused(server, capsys):
    server.intercept = as_openais_reasoning_models

    assert main([*JUDGE, "--temperature", "0"]) == 2 and not server.requests
    assert main([*JUDGE, "--max-tokens", "600"]) == 1 and winners() == [None] * 6
    assert "none of the 6 verdicts can be read" in capsys.readouterr().err
    assert {request["max_completion_tokens"] for request in server.requests} == {600}


def test_another_reasoning_effort_is_another_question(server):
    for effort in ("low", "high", "low"):
        assert main([*JUDGE, "--reasoning-effort", effort]) == 0

    assert [request["reasoning_effort"] for request in server.requests] == ["low"] * 12 + ["high"] * 12


@pytest.mark.parametrize(("status", "reason"), [(403, "Your organization must be verified"), (404, "was shut down")])
def test_a_refusal_of_the_model_gives_its_reason_and_costs_no_real_call(server, capsys, status, reason):
    server.intercept = lambda _: refusal(reason, status=status)

    assert main(JUDGE) == 2 and reason in capsys.readouterr().err and not server.requests


def test_calls_that_an_earlier_release_saved_are_not_made_again(server):
    """The key is that of the first release's ledger, worked out here from its format."""
    write_rows(Path("pairs.jsonl"), [{"prompt": "p", "a": "x", "b": "x"}])
    Path("mine.txt").write_text("{prompt} {a} {b}")
    request = {"turns": ["p x x"], "max_tokens": 512, "temperature": 0.0, "options": [], "lead": ""}
    key = hashlib.sha256(json.dumps(["openai:m", request], sort_keys=True).encode()).hexdigest()[:32]
    write_rows(
        Path("v.calls.jsonl"), [{"key": key, "answer": {"text": "[[C]]", "probabilities": None, "problem": None}}]
    )

    assert main([*JUDGE, "--template", "mine.txt"]) == 0
    assert winners() == ["tie"] and not server.requests and not server.probes


def test_a_limit_of_the_users_stands_even_if_it_is_the_usual_one(server):
    server.intercept = as_openais_reasoning_models

    main([*JUDGE, "--max-tokens", "512"])

    assert {request["max_completion_tokens"] for request in server.requests} == {512}


@pytest.mark.parametrize("options", [[], ["--max-tokens", "50000"]])
def test_a_limit_that_the_server_cannot_hold_stops_at_the_trial_call(server, capsys, options):
    server.intercept = lambda request: (
        refusal("max_tokens is too large") if request["max_tokens"] > 4096 else spending(2000, request)
    )

    assert main([*JUDGE, *options]) == 2

    assert "refused a trial call" in capsys.readouterr().err and not server.requests


def test_a_panels_liking_for_one_slot_cancels():
    class Leaning(Judge):
        def compare(self, prompt, first, second, reference=None):
            return Verdict.from_probabilities([0.9, 0.1, 0] if first == "good" else [0.6, 0.4, 0])

    assert [row["winner"] for row in judge_pairs(Panel([Leaning(), Leaning()]), rows("pairs.jsonl"))] == TRUTH
