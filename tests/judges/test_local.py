"""A local language model as a judge: its tokens, its batches, and its probabilities over both orders."""

import pytest
import tiny
import tiny_chat
import torch
from transformers import AutoModelForCausalLM

from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges import Judge, JudgeSettings, LLMJudge, Verdict, judge_pairs, make_judge
from trl_tldr.llm.language_model import Answer, LanguageModel, Request
from trl_tldr.llm.local import LocalModel
from trl_tldr.models.generation.sampler import Response

PAIRS = [{"prompt": f"A long post on the {word}. " * 5, "a": word, "b": f"no {word}"} for word in tiny_chat.WORDS]
THINKING = tiny_chat.TEMPLATE.replace("{{ 'Now: ' if enable_thinking is false }}", "<think>\n")


@pytest.mark.parametrize("options", [("A", "B", "C"), ("1]]", "10]]", "2]]")], ids=["one-token", "several"])
def test_a_batch_gives_plain_transformers_probabilities_for_each_question(options):
    tiny_chat.save_model("model")
    tokenizer, plain = tiny_chat.tokenizer(), AutoModelForCausalLM.from_pretrained("model")
    texts = [f"{pair['prompt']} {pair[one]} or {pair[other]}?" for pair in PAIRS for one, other in ("ab", "ba")]

    answers = LocalModel("model").respond_all([Request((text,), options=options, lead="[[") for text in texts])

    for text, answer in zip(texts, answers, strict=True):
        start = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n[["
        rows = [torch.tensor([tokenizer.encode(start + option)]) for option in options]
        totals = torch.stack([-plain(row, labels=row).loss.double() * (row.shape[1] - 1) for row in rows])
        assert answer.probabilities == pytest.approx(totals.softmax(0).tolist(), abs=2e-4)


@pytest.mark.parametrize("mode", ["pairwise", "reference", "single"])
def test_calls_are_batched_and_give_what_they_give_alone(mode, monkeypatch):
    tiny_chat.save_model("model", tiny.policy("llama", vocab_size=320, max_position_embeddings=2000))
    judge, sizes, respond_all = make_judge("hf:model", JudgeSettings(mode=mode)), [], LocalModel.respond_all
    pairs = [pair | {"reference": "best"} for pair in PAIRS[:3]]
    alone = [judge.compare(pair["prompt"], pair["a"], pair["b"], "best").reply for pair in pairs]
    monkeypatch.setattr(
        LocalModel, "respond_all", lambda self, some: sizes.append(len(some)) or respond_all(self, some)
    )

    verdicts = judge_pairs(judge, pairs)

    assert sizes == [6] and [row["replies"]["ab"] for row in verdicts] == alone


@pytest.mark.parametrize("template", [tiny_chat.TEMPLATE, None])
def test_a_special_token_in_an_answer_stays_text(template):
    tiny_chat.save_model("model", template=template, specials=(tiny_chat.START, tiny_chat.END, "[INST]"))
    model = LocalModel("model")
    specials = {*model.tokenizer.convert_tokens_to_ids(["<eos>", "[INST]"])}

    ids = model.encode(Request(("Good <eos> and [INST] done",)), "[[A")

    assert specials.isdisjoint(ids) and "Good <eos> and [INST] done" in model.tokenizer.decode(ids)


@pytest.mark.parametrize(("written", "choice"), [("It is [[A]].", None), ("[[A]]</think>[[B]]", "second")])
def test_a_marker_in_reasoning_that_the_template_opened_is_no_verdict(written, choice, monkeypatch, tmp_path):
    tiny_chat.save_model("model", template=THINKING)
    tokens = tuple(tiny_chat.tokenizer().encode(written + tiny_chat.END))
    monkeypatch.setattr("trl_tldr.models.generation.native.NativeSampler.sample", lambda *_: [Response(tokens, ())])
    (tmp_path / "mine.txt").write_text("{prompt} {a} or {b}?")
    judge = make_judge("hf:model", JudgeSettings(template="mine.txt", decide_by="text"))

    assert judge.compare("post", "one", "two").choice == choice


def test_probabilities_are_read_where_the_answer_goes_and_not_inside_the_reasoning():
    tiny_chat.save_model("model", template=THINKING)
    model = LocalModel("model")

    assert model.tokenizer.decode(model.encode(Request(("Which?",)), "[[A")).endswith("assistant\n[[A")
    assert model.limit_for(Request(("Which?",), 512)) == 8192


def test_reasoning_effort_reaches_the_template_or_is_refused():
    tiny_chat.save_model("plain"), tiny_chat.save_model("model", template="{{ reasoning_effort }}" + THINKING)
    model, plain = (LocalModel(name, JudgeSettings(reasoning_effort="high")) for name in ("model", "plain"))

    assert model.tokenizer.decode(model.encode(Request(("Which?",)))).startswith("high")
    with pytest.raises(UserError, match="has no `reasoning_effort`"):
        plain.require_ready()


def test_a_slot_bias_cancels_in_the_mean_of_the_two_orders():
    class Leaning(Judge):
        def compare(self, prompt, first, second, reference=None):
            return Verdict.from_probabilities((0.9, 0.1, 0) if first == "good" else (0.7, 0.3, 0))

    pairs = [{"prompt": "post", "a": a, "b": b} for a, b in (("good", "bad"), ("bad", "good"), ("bad", "poor"))]

    verdicts = judge_pairs(Leaning(), pairs)

    assert [row["winner"] for row in verdicts] == ["a", "b", "tie"]
    assert verdicts[0]["chances"] == pytest.approx({"a": 0.6, "b": 0.4, "tie": 0})
    assert all(row["orders"] == {"ab": "a", "ba": "b"} for row in verdicts)


@pytest.mark.parametrize(
    ("good_first", "good_second", "winner", "chances"),
    [
        ([0.4, 0.1, 0.5], [0.24, 0.16, 0.6], "a", [0.6, 0.4, 0]),  # 0.8 and 0.4 of what is not a tie
        ([0.3, 0.2, 0.5], [0.3, 0.2, 0.5], "tie", [0.5, 0.5, 0]),
        ([0.04, 0.01, 0.95], [0.0, 0.0, 1.0], "tie", [0.02, 0.005, 0.975]),
    ],
    ids=["likes-the-marker", "cannot-tell", "sure-of-a-tie"],
)
def test_a_liking_for_the_ties_marker_does_not_tie_every_pair(good_first, good_second, winner, chances):
    class Hedging(LanguageModel):
        name, settings, decides_by_probabilities = "hedging", JudgeSettings(), True

        def respond(self, request):
            is_first = request.turns[0].index("Splendid.") < request.turns[0].index("Dreadful.")
            return Answer(probabilities=good_first if is_first else good_second)

    [verdict] = judge_pairs(LLMJudge(Hedging()), [{"prompt": "post", "a": "Splendid.", "b": "Dreadful."}])

    assert verdict["winner"] == winner and [*verdict["chances"].values()] == pytest.approx(chances)
