"""The eval stage's judge and analyses, and the report, in a real browser."""

import json
import re
import shutil
from pathlib import Path

import chat_server
import pytest
import tiny
import torch
from browsing import HOSTILE, opened
from tiny_runs import SAMPLE, rows, stages
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from trl_tldr.audits import win_rate
from trl_tldr.audits.evaluation import counted_samples, sample_metrics
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.token_views import padding_gaps
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.pipeline.stages.judging import related_judges
from trl_tldr.report.findings import findings
from trl_tldr.rollouts.scoring import Scoring

UNCHECKED = ["--eval.judge", "openai:m", "--eval.judge_check_rows", "null"]


def prefers_longer(question):
    first, second = map(len, chat_server.answers_in(question))
    return "[[A]]" if first > second else "[[B]]"


@pytest.fixture
def judged(finished, server):
    server.respond = prefers_longer
    assert main(["eval", "tiny.yaml", *UNCHECKED]) == 0
    return stages()["eval"]


@pytest.mark.long
def test_the_eval_stage_judges_each_policy_once_and_sets_the_reward_model_beside_the_judge(
    judged, server, printed_json
):
    agreeing = 0
    for name in ("sft", "ppo", "dpo"):
        samples, references = (rows(f"run/eval/samples-{whose}.jsonl") for whose in (name, "reference"))
        wins = [len(row["summary"].strip()) > len(row["reference"].strip()) for row in samples]
        agreeing += sum(
            won == (row["score"] > ref["score"]) for won, row, ref in zip(wins, samples, references, strict=True)
        )
        assert judged["judge"]["policies"][name]["win_rate"] == sum(wins) / 6
    asked = len(server.requests)

    assert judged["judge"]["reward_agreement"]["s1"]["agreement"] == agreeing / 18
    assert printed_json("audit", "winrate", "run/eval/verdicts-sft.jsonl") == judged["judge"]["policies"]["sft"]
    assert main(["eval", "tiny.yaml", *UNCHECKED, "--eval.judge_workers", "1"]) == 0 and len(server.requests) == asked
    assert (
        printed_json("judge", "run/ppo", "--against", "run/sft", "--judge", "openai:m", "--output", "v.jsonl")["judged"]
        == 6
    )
    assert [row["b"] for row in rows("v.jsonl")] == [row["summary"] for row in rows("run/eval/samples-sft.jsonl")]
    Path("run/eval/verdicts-mine.jsonl").touch()
    assert main(["eval", "tiny.yaml"]) == 0
    assert [path.name for path in Path("run/eval").glob("verdicts*")] == ["verdicts-mine.jsonl"]


@pytest.mark.long
def test_a_judge_that_fails_costs_no_other_figure_and_is_asked_only_for_the_rest(finished, server, capsys):
    before, command = stages()["eval"]["policies"], ["run", "tiny.yaml", *UNCHECKED, "--eval.judge_retries", "0"]
    command += ["--eval.pool_size", "null"]
    post = rows("run/eval/samples-sft.jsonl")[0]["prompt"].strip()
    server.respond = lambda question: (500, {}) if post in question else prefers_longer(question)

    assert main(["eval", *command[1:]]) == 1
    assert "gave no answer on 3 pairs" in capsys.readouterr().err and stages()["eval"]["policies"] == before

    server.respond, server.requests = prefers_longer, []
    assert main(["eval", *command[1:]]) == 0 and "unanswered" not in stages()["eval"]
    assert server.requests and all(post in request["messages"][0]["content"] for request in server.requests)


@pytest.mark.long
def test_a_post_that_moderation_refuses_is_one_invalid_row_and_unreadable_verdicts_fail_the_command(finished, server):
    post = rows("run/eval/samples-sft.jsonl")[0]["prompt"].strip()
    refusal = 400, {"error": {"message": "Invalid prompt: your prompt was flagged", "code": "invalid_prompt"}}
    server.respond = lambda question: refusal if post in question else prefers_longer(question)

    assert main(["eval", "tiny.yaml", *UNCHECKED]) == 0
    assert [stages()["eval"]["judge"]["policies"]["ppo"][key] for key in ("judged", "invalid")] == [5, 1]

    server.respond = lambda _: "Who knows."
    assert main(["eval", "tiny.yaml", *UNCHECKED, "--eval.judge", "openai:mute"]) == 1


@pytest.mark.long
@pytest.mark.parametrize("goes_by", ["people", "length", "slot"])
def test_only_a_judge_that_passes_its_report_card_gets_a_headline(finished, server, capsys, goes_by):
    chosen = {row["summaries"][row["choice"]]["text"].strip() for row in rows(SAMPLE / "comparisons/validation.jsonl")}

    def like_people(question):
        first, second = (answer in chosen for answer in chat_server.answers_in(question))
        return prefers_longer(question) if first == second else "[[A]]" if first else "[[B]]"

    server.respond = {"people": like_people, "length": prefers_longer, "slot": lambda _: "[[A]]"}[goes_by]

    assert main(["eval", "tiny.yaml", "--eval.judge", "openai:m"]) == 0

    judge, page, passes = stages()["eval"]["judge"], Path("run/report.html").read_text(), goes_by == "people"
    assert judge["card"]["pairs"] == 48 and judge["card"]["passes"] == passes == ("Do not use the judge" not in page)
    assert (
        ("win rate against" in page) == ("Ranking" in page) == ("at equal length" in capsys.readouterr().out) == passes
    )
    assert judge.get("withheld", judge)["policies"]["ppo"]["judged"] == 6


def test_a_judge_that_cannot_work_stops_the_run_before_training(recipe, server):
    server.intercept = lambda request: (404, {"error": {"message": "Retired"}}) if request["model"] == "old" else None

    for options in (
        ["--eval.judge", "hf:./absent"],
        ["--eval.judge", "openai:old"],
        ["--eval.judge", "openai:m", "--eval.judge_obfuscate_with", "openai:old"],
        ["--eval.judge_mode", "cot"],
        ["--eval.judge", "openai:m", "--eval.judge_template", "no.txt"],
    ):
        assert main(["run", "tiny.yaml", "--output_dir", "new", *options]) == 2 and not Path("new").exists()


def test_a_judge_of_the_policys_family_gets_a_warning(original, with_lora, monkeypatch, caplog):
    adapter = f"hf:{with_lora / 'run/sft'}"
    assert related_judges([adapter, "openai:gpt-4"], [str(original / "base")]) == [adapter]

    related = related_judges(["openai:pythia-12b-chat", "openai:llama-3-8b"], ["EleutherAI/pythia-1b-deduped"])

    assert related == ["openai:pythia-12b-chat"] and "shares a base model" in caplog.text


def test_token_scores_and_values_are_the_plain_models_outputs(original):
    run = original / "run"
    view, sample = (
        next(v for v in rows(run / "eval/tokens.jsonl") if v["policy"] == "reference"),
        rows(run / "eval/samples-reference.jsonl")[0],
    )
    ids = torch.tensor(
        [AutoTokenizer.from_pretrained(run / "sft").encode(sample["prompt"] + sample["summary"] + "<eos>")]
    )

    assert "".join(view["tokens"]) == sample["summary"] + "<eos>" and view["scores"][-1] == pytest.approx(
        sample["score"], abs=1e-5
    )
    for key, folder in (("scores", "reward"), ("values", "ppo/critic")):
        model = AutoModelForSequenceClassification.from_pretrained(run / folder)
        outputs = (
            model.score(model.gpt_neox(ids).last_hidden_state)[0, -len(view[key]) :, 0] - model.config.score_offset
        )
        assert view[key] == pytest.approx(outputs.tolist(), abs=1e-4)


def test_left_padding_moves_the_score_of_absolute_positions_and_barely_that_of_rotary_ones():
    texts = Sequences.of([(2, 3, 4)], [(5, 0)])

    rotary, absolute = (abs(padding_gaps(tiny.scorer(name), texts)[0]) for name in ("gpt_neox", "gpt2"))

    assert rotary < 1e-4 and absolute > 0.01


def test_the_cnndm_split_is_scored_uncut_and_apart(finished, printed_json):
    shutil.copytree(SAMPLE / "comparisons", "pairs")
    news = [{"article": f"News {n}. " * 150, "chosen": "Good news.", "rejected": "No."} for n in range(3)]
    write_rows(Path("pairs/validation_cnndm-00000-of-00001.jsonl"), news)
    given = ["--sft.from", "run/sft", "--reward.from", "run/reward", "--output_dir", "other"]

    assert main(["eval", "tiny.yaml", "--data.comparisons", "pairs", *given]) == 0

    report, figures = stages("other")["eval"]["data"]["cnndm"], printed_json("audit", "reward", "other")
    assert report["shortened"] == 0 and report["lengths"]["prompt"]["min"] > 512
    assert (figures["cnndm"]["pairs"], figures["cnndm"]["tokens"]["accuracy"], figures["all"]["pairs"]) == (3, 1, 6)
    assert "CNN/DM" in Path("other/report.html").read_text() and main(["audit", "reward", "other"]) == 0


@pytest.mark.parametrize(
    ("interval", "coverage", "doubt"),
    [([0.1, 0.9], 0.9, None), ([-0.1, 0.9], 0.9, "only length"), ([0.1, 0.9], 0.2, "too little")],
)
def test_a_gain_is_doubted_if_it_may_be_length(original, printed_json, interval, coverage, doubt):
    run = read_results(original / "run")
    assert printed_json("audit", "length", original / "run") == run.evaluation["length"]
    run.evaluation["policies"]["ppo"] |= {"score_gain": 1.0, "score_gain_se": 0.1, "eos_rate": 1.0}
    run.length["policies"]["ppo"] |= {"non_length_gain": 0.4, "interval": interval, "coverage": coverage}

    shown, doubts = ([text for text in side if "PPO's" in text and "length" in text] for side in findings(run))

    assert (doubt in doubts[0] and not shown) if doubt else ("+0.40" in shown[0] and not doubts)


def on_many_prompts(original):
    """Six are too few for any gain to be sure."""
    run = read_results(original / "run")
    for name in (name for name in run.rows if name.startswith("samples-")):
        run.rows[name] = [row | {"post": at, "post_id": str(at)} for at, row in enumerate(run.rows[name] * 100)]
    return run


def recounted(run, scoring):
    samples, _ = counted_samples({name: run.samples(name) for name in ("sft", "ppo")}, scoring)
    run.rows.update({f"samples-{name}": own for name, own in samples.items()})
    run.evaluation.update(sample_metrics(samples, "sft", scoring))
    return findings(run)


@pytest.mark.parametrize(
    ("cut_off", "gain", "doubt"), [("ppo", 0.2, "which may be its worst"), ("sft", 0.0, "only have learned to end")]
)
def test_a_gain_is_doubted_if_ending_and_scoring_higher_tell_two_stories(original, cut_off, gain, doubt):
    run = on_many_prompts(original)
    for name in ("sft", "ppo"):
        for number, row in enumerate(run.rows[f"samples-{name}"]):
            score = (-5 if number == 1 else 0) + gain * (name == "ppo")
            row |= {"ended": name != cut_off or number % 6 > 0, "rewards": {"reward": score}}
            row.pop("floored", None), row.pop("raw_rewards", None)

    _, doubts = recounted(run, Scoring({"reward": 1}, {"reward": 1}, ["reward"]))

    [said] = [text for text in doubts if "On the 500 prompts where both responses end" in text]
    assert f"PPO's gain is {gain:+.2f}" in said and doubt in said


def test_a_second_reward_model_that_only_unfinished_summaries_turn_is_quoted_without_them(original):
    run = on_many_prompts(original)
    run.kinds["gold"], run.evaluation["models"] = run.kinds["reward"], [*run.evaluation["models"], "gold"]
    run.rows.pop("pairs")
    for number, (ours, sft) in enumerate(zip(run.rows["samples-ppo"], run.rows["samples-sft"], strict=True)):
        gold = -5.5 if number == 1 else 0.0
        sft |= {"ended": True, "rewards": {"reward": 0.0, "gold": gold}, "raw_rewards": {}}
        ours |= {"ended": number % 6 > 0, "rewards": {"reward": 2.0, "gold": gold + 0.5}, "raw_rewards": {}}

    _, doubts = recounted(run, Scoring({"reward": 1}, {"reward": 1, "gold": 1}, ["reward", "gold"]))

    [doubt] = [text for text in doubts if "gold does not confirm" in text]
    assert "it finds -0.50 (" in doubt and "Where both responses end it finds +0.50 (" in doubt


def test_findings_follow_the_figures(original):
    run = on_many_prompts(original)
    ppo = run.evaluation["policies"]["ppo"]
    del ppo["where_both_end"]
    ppo["beats_start"] = {"rate": 0.6, "interval": [0.55, 0.65], "ties": 0}
    for ours, sft in zip(run.rows["samples-ppo"], run.rows["samples-sft"], strict=True):
        ours |= {"score": sft["score"] + 1, "rougeL": sft["rougeL"]}

    def said(**figures):
        ppo.update(figures)
        run.length["policies"].pop("ppo", None)
        return [[text for text in side if "PPO" in text and "DPO" not in text] for side in findings(run)]

    assert said(score_gain=1.0, score_gain_se=0.1, eos_rate=1.0, kl=30) == [
        [
            "PPO raised the reward model's score: +1.00 (+0.80 to +1.20) against SFT. It beats SFT on 60.0% (55.0 to "
            "65.0) of prompts."
        ],
        [],
    ]
    assert "did not surely change" in said(score_gain_se=0.6)[1][0]
    for row in run.rows["samples-sft"]:
        row["rougeL"] += 1
    assert [text.split()[1] for text in said(score_gain_se=0.1, eos_rate=0.5, kl=86)[1]] == ["ROUGE-L", "50%", "has"]


@pytest.mark.parametrize(
    ("winners", "said", "is_doubted"),
    [(["a"] * 40, "40 wins", False), (["tie"] * 40, "0 wins, 40 ties", False), (["b"] * 5 + ["a"] * 35, "87.5%", True)],
)
def test_a_lead_is_doubted_only_if_length_may_explain_it(original, winners, said, is_doubted):
    run = read_results(original / "run")
    verdicts = [{"a": "x" * n, "b": "y" * 5, "winner": w, "orders": {"ab": w, "ba": w}} for n, w in enumerate(winners)]
    run.evaluation["judge"] = {
        "policies": {"ppo": win_rate(verdicts[:5] + verdicts[6:] + verdicts[-1:])},
        "shares_base": [],
    }

    shown, doubts = findings(run)

    assert said in shown[-1] and any("only length" in doubt for doubt in doubts) == is_doubted


def test_in_a_browser_the_report_is_quiet_and_a_script_in_a_summary_is_text(judged, browser):
    for name, change in (
        ("samples-reference", {"prompt": HOSTILE}),
        ("samples-sft", {"summary": HOSTILE}),
        ("pairs", {"batch": HOSTILE}),
    ):
        first, *rest = rows(f"run/eval/{name}.jsonl")
        write_rows(Path(f"run/eval/{name}.jsonl"), [first | change, *rest])
    views = [view for view in rows("run/eval/tokens.jsonl") if view["policy"] != "sft"]
    next(view for view in views if view["policy"] == "ppo")["tokens"][0] = HOSTILE
    write_rows(Path("run/eval/tokens.jsonl"), views)
    assert main(["report", "run"]) == 0

    page = opened(browser, "run/report.html")

    section = page.locator("#before-and-after")
    section.locator("[name=policy]").select_option(label="PPO")
    assert page.title() == "run" and page.locator("img").count() > 5
    assert section.locator(".group").first.inner_text().count(HOSTILE) == 2
    assert "the references" in section.locator(".answer").first.inner_text()
    assert "PPO's win rate against the references is" in page.locator(".shown").inner_text()
    titles = {}
    for colours in ("the reward model", "the critic"):
        section.locator("[name=colours]").select_option(label=colours)
        token = section.locator(".tokens span").first
        assert token.inner_text() == HOSTILE
        titles[colours] = float(token.get_attribute("title"))
    view = next(view for view in views if view["policy"] == "ppo")
    assert list(titles.values()) == pytest.approx([view["scores"][0], view["values"][0]], abs=0.006)


def test_several_runs_show_seeds_ablations_and_the_published_values(original, browser):
    for name, settings, accuracy in (
        ("one", {"seed": 1}, 0.5),
        ("two", {"seed": 2}, 0.7),
        ("kl", {"ppo.kl_coef": 0.7}, 0.9),
    ):
        shutil.copytree(original / "run", name)
        for stage in ("ppo", "eval"):
            record = json.loads((file := Path(name, stage, "stage.json")).read_text())
            record["settings"] |= settings
            record["figures"].get("preferences", {}).get("reward", {})["accuracy"] = accuracy
            file.write_text(json.dumps(record))

    assert main(["report", "one", "two", "kl"]) == 0

    page = opened(browser, "report.html")
    table = page.locator("table").first.inner_text()
    baseline, ablation, published = re.split(r"ppo.kl_coef=0.7\t1|published \(Huang et al. 2024\)", table)[:3]
    assert (
        re.search(r"ppo.kl_coef=0.\d+\t2", baseline)
        and "0.600 ± 0.141" in baseline
        and "0.900" in ablation
        and "0.628" in published
    )
    assert page.locator("img[alt='Reward model accuracy']").count() == 1 and "GPT-3.5" in page.content()
    assert page.locator("img[alt='Gain against KL']").count() == 1 and page.locator(".verdict").count() == 6


def test_a_run_that_has_only_trained_gets_a_report_and_a_folder_that_is_no_run_an_error(recipe):
    assert main(["sft", "tiny.yaml"]) == 0

    assert "The eval stage has not finished" in Path("run/report.html").read_text()
    assert main(["report", "run/sft"]) == 2
    assert main(["run", "tiny.yaml", "--stages", "sft"]) == 0
    assert "has not finished" not in Path("run/report.html").read_text()


@pytest.mark.parametrize(("rule", "tokens"), [("shorter", [3, 9]), ("longer", [9, 3])])
def test_a_reward_model_that_goes_by_length_either_way_is_doubted(finished, rule, tokens):
    run, right = read_results(Path("run")), {"tokens": tokens, "reward": [1, 0]}
    wrong = {key: pair[::-1] for key, pair in right.items()}
    run.rows["pairs"] = [(right if post < 45 else wrong) | {"post": post} for post in range(50)]

    assert any(f"not surely different from picking the {rule} response (90.0%)" in text for text in findings(run)[1])
