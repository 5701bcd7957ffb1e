"""A stage of the kind `judge`, and `trained:FOLDER`."""

import random
from pathlib import Path

import pytest
import tiny
import tiny_chat
import torch
from tiny_runs import rows, stages
from transformers import AutoModelForSequenceClassification

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.judges import judge_pairs, make_judge
from trl_tldr.models.classifier import PairFormat
from trl_tldr.trainers.judge import JudgeConfig, judge_rows, judge_trainer

MERITS = {"w3": 1, "w4": 0}
RUN = ["run", "judge-small", "--model=base", "--data.comparisons=votes", "--output_dir=run"]


def votes(count, seed, with_ties):
    """The last word decides, and two answers that end alike tie."""
    draw, made = random.Random(seed), []
    while len(made) < count:
        a, b = ([*draw.choices(tiny.WORDS[8:], k=draw.randint(1, 3)), draw.choice([*MERITS])] for _ in "ab")
        winner = {1: "a", 0: "tie", -1: "b"}[MERITS[a[-1]] - MERITS[b[-1]]]
        prompt = " ".join(["w5"] * seed + draw.choices(tiny.WORDS[8:], k=3))
        made += [{"prompt": prompt, "a": " ".join(a), "b": " ".join(b), "winner": winner}] * (
            with_ties or winner != "tie"
        )
    return made


@pytest.mark.parametrize("with_ties", [False, True])
def test_the_loss_is_cross_entropy_over_both_orders_by_plain_transformers(with_ties):
    model, tokenizer, some = tiny.scorer(), tiny.tokenizer(), votes(6, 0, with_ties)
    layout, losses = PairFormat(tokenizer, 99, with_ties), []
    for vote, (first, second) in ((vote, order) for vote in some for order in ("ab", "ba")):
        ids = torch.tensor(
            [tokenizer.encode(f"{vote['prompt']} {vote[first]} <eos> {vote[second]}" + " <eos>" * (1 + with_ties))]
        )
        logits = model.score(model.gpt_neox(ids).last_hidden_state)[ids == tiny.EOS][:, 0]
        losses.append(-logits.log_softmax(0)[[first, second, "tie"].index(vote["winner"])].item())
    args = JudgeConfig(**tiny.QUIET | {"max_steps": 1, "per_device_train_batch_size": 6, "group_by_prompt": True})

    trainer = judge_trainer(model, args, layout, train_dataset=judge_rows(some, layout), processing_class=tokenizer)

    assert trainer.train().training_loss == pytest.approx(sum(losses) / 12, abs=1e-5)


@pytest.fixture
def base():
    tiny.policy(hidden_size=32, initializer_range=0.1).save_pretrained("base"), tiny.tokenizer().save_pretrained("base")


@pytest.mark.long
@pytest.mark.parametrize(("with_ties", "options"), [(False, ["--lora"]), (True, [])])
def test_a_judge_learns_a_planted_preference_and_serves_wherever_a_judge_goes(base, printed_json, with_ties, options):
    tiny_chat.write("votes", train=votes(640, 1, with_ties), validation=(held := votes(60, 2, with_ties)))

    assert main([*RUN, "--judge.learning_rate=1e-2", "--judge.num_train_epochs=4", *options]) == 0

    verdicts = judge_pairs(make_judge("trained:run/judge"), held)
    assert sum(ours["winner"] == theirs["winner"] for ours, theirs in zip(verdicts, held, strict=True)) >= 57
    card = printed_json("audit", "judge", "trained:run/judge", "--comparisons", "votes")
    assert card == stages()["judge"]["card"] and card["passes"] and card["position"]["consistent"] > 0.9
    assert "Use this run&#39;s judge (judge)" in Path("run/report.html").read_text()
    assert main(["judge", "votes/validation.jsonl", "--judge", "reward:run/judge", "--output", "v.jsonl"]) == 2


def test_long_prompts_lose_their_middle_and_long_pairs_are_dropped_and_both_are_counted(base, capsys):
    long = [{"prompt": "w6 " * 30 + "w7", "a": "w3", "b": "w4"}, {"prompt": "w6", "a": "w3 " * 40, "b": "w4"}]
    tiny_chat.write(
        "votes", train=votes(6, 1, False) + [row | {"winner": "a"} for row in long], validation=votes(4, 2, False)
    )

    assert main([*RUN, "--data.max_query_length=8", "--judge.max_length=30"]) == 0

    account = stages()["judge"]["data"]["train"]
    assert [account[key] for key in ("read", "used", "over_max_length", "shortened")] == [8, 7, 1, 1]
    assert "without the middle" in make_judge("trained:run/judge").compare(long[0]["prompt"], "w3", "w4").reply
    assert len(rows("run/judge/card-people.jsonl")) == 4
    assert AutoModelForSequenceClassification.from_pretrained("run/judge").config.judge_format["prompt_tokens"] == 8


def test_what_is_no_trained_judge_or_no_setting_of_one_is_refused(base, capsys):
    tiny.scorer().save_pretrained("reward"), tiny.tokenizer().save_pretrained("reward")
    write_rows(Path("pairs.jsonl"), votes(2, 1, False))

    assert main(["judge", "pairs.jsonl", "--judge", "trained:reward", "--output", "v.jsonl"]) == 2
    assert main([*RUN, "--judge.odin"]) == 2

    said = capsys.readouterr().err
    assert "is no trained judge" in said and "`odin` is for a reward model" in said


def test_a_judges_card_leaves_out_the_pairs_that_it_was_trained_on(base, printed_json):
    made = [{"prompt": f"w6 {word}", "a": f"w3 {word}", "b": "w4", "winner": "a"} for word in tiny.WORDS[8:20]]
    tiny_chat.write("votes", train=made[:8], validation=made[8:])
    write_rows(Path("all.jsonl"), made)
    assert main(RUN) == 0

    assert printed_json("audit", "judge", "trained:run/judge", "--comparisons", "all.jsonl")["votes"] == len(made) - 8
