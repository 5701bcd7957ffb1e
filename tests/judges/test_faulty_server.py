"""Whatever the server does, no verdict is lost, doubled or invented."""

import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from chat_server import KEY, answers_in, completion, prefers_good
from tiny_runs import rows

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows

JUDGE = ["judge", "pairs.jsonl", "--judge", "openai:m", "--output", "v.jsonl"]
TRUTH = ["a", "b", "tie"] * 4
PASSING_FAULTS = {
    "429": lambda: (429, {"error": {"message": "Slow down"}}),
    "500": lambda: (500, b"<html>Oops</html>"),
    "time-out": lambda: time.sleep(1.5) or "[[A]]",
    "torn body": lambda: (200, b'{"choices": [{"message": {"content": "[[A]]'),
    "no choices": lambda: {"choices": []},
}


@pytest.fixture(autouse=True)
def pairs(monkeypatch):
    monkeypatch.setattr("trl_tldr.llm.server.GARBLED_PAUSE_SECONDS", 0)
    texts = {"a": ("good", "bad"), "b": ("bad", "good"), "tie": ("bad", "poor")}
    write_rows(
        Path("pairs.jsonl"), ({"prompt": f"post {n}.", "a": texts[w][0], "b": texts[w][1]} for n, w in enumerate(TRUTH))
    )


def winners():
    return [row["winner"] for row in rows("v.jsonl")]


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_is_retried(server, fault):
    seen = Counter()

    def respond(question):
        seen[question] += 1
        return PASSING_FAULTS[fault]() if seen[question] == 1 and "post 1." in question else prefers_good(question)

    server.respond = respond

    assert main([*JUDGE, "--timeout", "1"]) == 0
    assert winners() == TRUTH and len(server.requests) == 24 + 2 and len(rows("v.calls.jsonl")) == 24


@pytest.mark.parametrize("fault", ["500", "torn body"])
def test_a_lasting_fault_is_given_up_on_and_only_its_calls_are_made_again(server, fault, capsys):
    server.respond = lambda question: PASSING_FAULTS[fault]() if "post 0." in question else prefers_good(question)
    assert main([*JUDGE, "--retries", "2"]) == 1
    assert winners() == [None, *TRUTH[1:]] and len(server.requests) == 22 + 2 * 3
    assert "1 of 12 rows got no answer" in capsys.readouterr().err

    server.respond, server.requests = prefers_good, []

    assert main(JUDGE) == 0
    assert winners() == TRUTH and len(server.requests) == 2 and "failed" not in rows("v.jsonl")[0]


@pytest.mark.parametrize("reply", [completion(""), completion(None), completion("At first [[A]] looks", "length")])
def test_an_empty_or_cut_off_reply_is_invalid_and_not_paid_for_again(server, reply, printed_json):
    server.respond = lambda question: (
        reply if "post 0." in question and answers_in(question)[0] == "good" else prefers_good(question)
    )

    assert printed_json(*JUDGE)["invalid"] == 1 == printed_json(*JUDGE)["invalid"]
    assert winners() == [None, *TRUTH[1:]] and len(server.requests) == 24


def test_a_wrong_key_stops_at_once_and_no_key_is_shown_or_saved(server, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "sk-a-wrong-key")
        assert main([*JUDGE, "--workers", "2"]) == 2
    assert len(server.requests) <= 2 and not Path("v.jsonl").exists()
    server.respond = lambda question: (400, {"error": KEY}) if "post 0." in question else f"{KEY} [[C]]"

    assert main(JUDGE) == 1

    shown = "".join(capsys.readouterr()) + "".join(path.read_text() for path in Path().iterdir())
    assert "refused the key" in shown and "sk-" not in shown


def test_without_a_key_or_a_server_nothing_is_sent(monkeypatch, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("trl_tldr.llm.server.ServedModel._call", lambda *_: pytest.fail("It called."))

    assert main(JUDGE) == 2 and "OPENAI_API_KEY" in capsys.readouterr().err


def test_a_server_that_is_down_is_not_asked_for_every_row(server):
    write_rows(Path("pairs.jsonl"), ({"prompt": str(n), "a": "x", "b": "y"} for n in range(200)))
    server.respond = lambda _: (503, {})

    assert main([*JUDGE, "--retries", "0", "--workers", "2"]) == 1
    assert len(server.requests) <= 22 and winners() == [None] * 200


def test_calls_run_at_once_up_to_the_number_of_workers(server):
    together, busy, counts = threading.Barrier(4, timeout=20), [], []

    def respond(question):
        busy.append(question)
        counts.append(len(busy))
        together.wait()
        busy.remove(question)
        return prefers_good(question)

    server.respond = respond

    assert main([*JUDGE, "--workers", "4", "--retries", "0"]) == 0 and max(counts) == 4


def test_after_a_kill_and_a_torn_line_only_unanswered_calls_are_made(server):
    reached, killed = threading.Event(), threading.Event()

    def respond(question):
        if len(server.requests) > 9:
            reached.set()
            killed.wait(60)
        return prefers_good(question)

    server.respond = respond
    with subprocess.Popen(
        [sys.executable, "-m", "trl_tldr", *JUDGE, "--workers", "1"], stderr=subprocess.DEVNULL
    ) as job:
        assert reached.wait(60)
        assert main(JUDGE) == 2  # the first job holds the file
        job.kill()
    killed.set()
    Path("v.calls.jsonl").write_bytes(Path("v.calls.jsonl").read_bytes()[:-9])
    server.requests = []

    assert main(JUDGE) == 0 == main(JUDGE)
    assert winners() == TRUTH and len(server.requests) == 24 - 8


def test_a_reply_that_the_server_broke_off_is_no_vote_and_is_asked_again(server):
    server.respond = lambda question: (
        completion("[[B]] has", "abort") if "post 0." in question else prefers_good(question)
    )
    assert main(JUDGE) == 1 and winners() == [None, *TRUTH[1:]]

    server.respond = lambda question: completion([{"type": "text", "text": prefers_good(question)}])

    assert main(JUDGE) == 0 and winners() == TRUTH and len(server.requests) == 26


def test_pairs_that_are_too_long_are_invalid_and_hold_up_no_others(server, capsys):
    too_long = 400, {"error": {"message": "The request exceeds the available context size"}}
    server.respond = lambda question: prefers_good(question) if "post 11." in question else too_long

    assert main([*JUDGE, "--workers", "1"]) == 0 and winners() == [*[None] * 11, "tie"]
    server.respond = lambda _: (400, {"error": {"message": "Unsupported value: 'messages'"}})
    assert main(JUDGE) == 2 and "Unsupported value" in capsys.readouterr().err
