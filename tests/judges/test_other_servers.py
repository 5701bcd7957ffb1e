"""Gemini's compatible API, gateways and Ollama as their users report them, and two servers with one model name."""

import hashlib
import json
import threading
from pathlib import Path

import pytest
from chat_server import KEY, completion, prefers_good, serving
from tiny_runs import rows

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.judges import JudgeSettings, Ledger
from trl_tldr.llm import calls
from trl_tldr.llm.language_model import Request
from trl_tldr.llm.loading import make_model

JUDGE = ["judge", "pairs.jsonl", "--judge", "openai:m", "--output", "v.jsonl"]
TRUTH = ["a", "b", "a"]


def write_pairs(first_prompt="post 0."):
    sides = [("good", "bad"), ("bad", "good"), ("good", "poor")]
    prompts = [first_prompt, "post 1.", "post 2."]
    write_rows(Path("pairs.jsonl"), ({"prompt": p, "a": a, "b": b} for p, (a, b) in zip(prompts, sides, strict=True)))


@pytest.fixture(autouse=True)
def pairs():
    write_pairs()


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that calls would have waited."""
    waited = []
    monkeypatch.setattr("trl_tldr.llm.server.pause", waited.append, raising=False)
    return waited


def winners():
    return [row["winner"] for row in rows("v.jsonl")]


def googles(status, message, **more):
    return status, [{"error": {"code": status, "message": message, **more}}], {}


def rate_limit(delay):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}] if delay else []
    return googles(429, "You exceeded your current quota.", details=details)


def test_two_servers_with_one_model_name_share_no_answers(server, monkeypatch):
    with serving(lambda _: "[[C]]") as other:
        assert main(JUDGE) == 0 == main([*JUDGE, "--base-url", other.url]) and winners() == ["tie"] * 3
        assert main([*JUDGE, "--base-url", server.url + "/"]) == 0 and winners() == TRUTH
        monkeypatch.setenv("OPENAI_BASE_URL", other.url.replace("//", "//me:secret@"))
        assert main(JUDGE) == 0 and winners() == ["tie"] * 3

    assert len(server.requests) == len(other.requests) == 6
    assert not any(word in Path("v.calls.jsonl").read_text() for word in ("secret", "127.0.0.1", KEY))


def save_as_an_earlier_release(file, problem=None):
    write_rows(Path("pairs.jsonl"), [{"prompt": "p", "a": "x", "b": "x"}])
    Path("mine.txt").write_text("{prompt} {a} {b}")
    request = {"turns": ["p x x"], "max_tokens": 512, "temperature": 0.0, "options": [], "lead": ""}
    key = hashlib.sha256(json.dumps(["openai:m", request], sort_keys=True).encode()).hexdigest()[:32]
    write_rows(Path(file), [{"key": key, "answer": {"text": "Old. [[C]]", "probabilities": None, "problem": problem}}])


def reply_from(*options):
    assert main([*JUDGE, "--template", "mine.txt", *options]) == 0
    return rows("v.jsonl")[0]["replies"]["ab"]


def test_calls_without_an_address_serve_one_server_only(server, monkeypatch):
    save_as_an_earlier_release("v.calls.jsonl")

    with serving(lambda _: "New. [[C]]") as other:
        assert reply_from("--base-url", other.url) == "New. [[C]]"
        assert reply_from() == reply_from("--base-url", server.url) == "Old. [[C]]"
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        assert reply_from() == "New. [[C]]"


@pytest.mark.parametrize("in_rewards", [False, True])
def test_in_a_run_they_are_those_of_the_server_that_its_recipe_names(server, in_rewards):
    from trl_tldr.pipeline.context.upgrade import attribute_earlier_calls
    from trl_tldr.runs.folder import RunFolder

    save_as_an_earlier_release("run/eval/calls.jsonl")
    server.respond = lambda _: "New. [[C]]"
    with serving() as named:
        recipe = {"eval": {"judge": "openai:m", "judge_base_url": named.url}}
        if in_rewards:
            recipe = {"ppo": {"rewards": [{"from": "openai:m", "args": {"base_url": named.url}}]}}
        Path("run/recipe.yaml").write_text(json.dumps(recipe))

        attribute_earlier_calls(RunFolder(Path("run")))

        Path("run/eval/calls.jsonl").rename("v.calls.jsonl")
        assert reply_from() == "New. [[C]]" and reply_from("--base-url", named.url) == "Old. [[C]]"


def test_a_reply_that_an_earlier_release_left_no_room_for_is_asked_again(server):
    save_as_an_earlier_release("v.calls.jsonl", problem="cut off (length)")
    server.respond = lambda _: "New. [[C]]"

    assert reply_from() == "New. [[C]]"


@pytest.mark.parametrize("in_trial", [True, False])
@pytest.mark.parametrize("message", [{"message": {"role": "assistant"}}, {}])
def test_thinking_that_shows_only_in_the_total_gets_room(server, in_trial, message):
    def think(request):
        question = request["messages"][-1]["content"]
        if request["max_tokens"] > 2000 or not (in_trial or "post" in question):
            return None
        usage = {"prompt_tokens": len(question) // 4, "completion_tokens": 0, "total_tokens": len(question) // 4 + 511}
        return {"choices": [{"index": 0, "finish_reason": "length", **message}], "usage": usage}

    server.intercept = think

    assert main([*JUDGE, "--workers", "1"]) == 0 and winners() == TRUTH
    assert len(server.requests) == (6 if in_trial else 7)


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]},
        completion("[[A]]", "content_filter: RECITATION"),
        {"error": {"code": 403, "message": "Your input was flagged by moderation"}},
    ],
)
def test_a_filtered_reply_is_one_invalid_row_that_is_not_sent_again(server, reply, pauses):
    server.respond = lambda question: reply if "post 0." in question else prefers_good(question)

    assert main(JUDGE) == 0 == main(JUDGE)
    assert winners() == [None, *TRUTH[1:]] and len(server.requests) == 6


@pytest.mark.parametrize(
    ("refusal", "seconds"),
    [
        (rate_limit("37s"), 37),
        (googles(429, "Quota exceeded. Please retry in 58.4s."), 58.4),
        (rate_limit(None), 60),
        ((429, {}, {"Retry-After": 90}), 90),
        ((200, {"error": {"code": 429, "message": "Rate limited upstream"}}, {}), 60),
    ],
)
def test_a_rate_limit_is_waited_out(server, pauses, refusal, seconds):
    server.respond = lambda question: refusal if sum(pauses) < seconds else prefers_good(question)

    assert main([*JUDGE, "--workers", "1"]) == 0 and winners() == TRUTH
    assert sum(pauses) < 1.2 * seconds


def test_a_call_keeps_its_retries_while_others_use_up_the_allowance(server, monkeypatch):
    model, others = make_model("openai:m", JudgeSettings(retries=1)), []

    def let_another_call_through(_):
        others.append(model.respond(Request(("Another question",), 8)))

    monkeypatch.setattr("trl_tldr.llm.server.pause", let_another_call_through, raising=False)
    server.respond = lambda question: rate_limit("1s") if question == "Mine" and len(others) < 3 else "Done"

    assert model.respond(Request(("Mine",), 8)).text == "Done" and len(others) == 3


@pytest.mark.parametrize(
    "refusal", [rate_limit("40000s"), (429, {"error": {"message": "Out of quota", "code": "insufficient_quota"}})]
)
def test_a_quota_that_will_not_return_soon_is_not_waited_for(server, pauses, capsys, refusal):
    server.respond = lambda _: refusal

    assert main(JUDGE) == 1 and not pauses and len(server.requests) == 6 and "quota" in capsys.readouterr().err


def test_a_job_that_stops_ends_the_pauses_of_its_workers():
    is_pausing = threading.Event()

    def work(item):
        if item == "waits":
            is_pausing.set()
            calls.pause(3600)
        is_pausing.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calls.call_all(work, ["stops", "waits"], 2, Ledger())


@pytest.mark.parametrize(
    ("refusal", "status", "words"),
    [
        ((503, [{"error": {"details": ["x" * 400], "message": "The model is overloaded."}}]), 1, "is overloaded"),
        (googles(400, "API key not valid. Please pass a valid API key."), 2, "refused the key"),
        (googles(400, 'Invalid JSON payload received. Unknown name "foo".'), 2, 'Unknown name "foo"'),
        ({"error": {"message": "Upstream has no credit", "code": 402}}, 1, "Upstream has no credit"),
        ({"error": "Unexpected endpoint or method."}, 1, "Unexpected endpoint"),
        ([{"error": {"code": 404, "message": "models/m is not found"}}], 2, "models/m is not found"),
        ({"choices": [{"error": {"code": 502, "message": f"{KEY} hung up"}}]}, 1, "[key] hung up"),
    ],
)
def test_an_errors_reason_is_shown_whatever_its_shape_and_status(server, pauses, capsys, refusal, status, words):
    server.intercept = lambda _: refusal

    assert main(JUDGE) == status and words in capsys.readouterr().err and not rows("v.calls.jsonl")


def test_a_pair_beyond_geminis_window_is_one_invalid_row(server):
    refusal = googles(400, "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).")
    server.respond = lambda question: refusal if "post 0." in question else prefers_good(question)

    assert main(JUDGE) == 0 and winners() == [None, *TRUTH[1:]]


def with_window(size, kept=None):
    """As Ollama, which keeps the window's size or, in some releases, half of it. A token is four bytes."""

    def answer(request):
        question = request["messages"][-1]["content"]
        tokens = len(question.encode()) // 4
        reply = completion(prefers_good(question) if "post" in question else "OK")
        return reply | {"usage": {"prompt_tokens": tokens if tokens <= size else kept or size}}

    return answer


@pytest.mark.parametrize(
    ("prompt", "window"),
    [
        ("My cat sings all night. " * 2000, with_window(4096)),
        ("My cat sings all night. " * 680, with_window(4096)),
        ("My cat sings all night. " * 680, with_window(4096, kept=2050)),
        ("猫整夜唱歌。" * 1000, with_window(2900)),
        ("My cat sings all night. " * 100, with_window(200)),
    ],
    ids=["most", "a little", "half", "without spaces", "small window"],
)
def test_a_prompt_that_the_server_cut_gives_no_verdict_until_it_fits(server, capsys, prompt, window):
    write_pairs(f"post {prompt}")
    server.intercept = window

    assert main(JUDGE) == 0 and winners() == [None, *TRUTH[1:]]
    assert capsys.readouterr().err.count("OLLAMA_CONTEXT_LENGTH") == 1

    server.intercept = with_window(10**6)
    assert main(JUDGE) == 0 and winners() == TRUTH


@pytest.mark.parametrize("count", [lambda text: len(text.split()) + 3, lambda _: 0, lambda _: 10])
def test_a_low_count_of_a_prompt_that_was_read_whole_is_no_cut(server, count):
    write_pairs("post, and more. " * 300)

    def answer(request):
        question = request["messages"][-1]["content"]
        reply = completion(prefers_good(question) if "post" in question else "OK")
        return reply | {"usage": {"prompt_tokens": count(question)}}

    server.intercept = answer

    assert main(JUDGE) == 0 and winners() == TRUTH
