"""The length audits, the controls, the guard and named rewards, through recipes."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
from safetensors.torch import load_file, save_file
from tiny_runs import SAMPLE, rows, stages

from trl_tldr.audits import win_rate
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.evaluation.judges import Ledger, make_judge
from trl_tldr.pipeline.running.reporting import read_results, write_report
from trl_tldr.pipeline.stages.base import check_stage
from trl_tldr.pipeline.studies.sweep_files import list_runs, read_sweep
from trl_tldr.report.findings import findings
from trl_tldr.report.length_table import length_table
from trl_tldr.report.results import Results

REWARDS = """
def short(completion_ids):
    return [-len(ids) for ids in completion_ids]

def within(prompts, limit):
    return [float(most) - len(prompt.split("TITLE: ")[1].split("\\n")[0]) for prompt, most in zip(prompts, limit)]
"""


@pytest.fixture
def before_ppo(finished):
    for stage in ("ppo", "dpo", "eval"):
        shutil.rmtree(f"run/{stage}")


def test_every_run_has_the_audits_and_the_commands_give_the_same(finished, printed_json, capsys):
    summary = stages()

    assert len(rows("run/eval/pool.jsonl")) == 6 * 8 and summary["ppo"]["guard"] == {"alarms": [], "kept": None}
    assert printed_json("audit", "cartography", "run") == summary["reward"]["cartography"]
    assert printed_json("audit", "overoptimization", "run").items() < summary["eval"]["overoptimization"].items()
    assert printed_json("audit", "length", "run")["pool"] == summary["eval"]["length"]["pool"]
    for audit, words in (
        ("cartography", "mean margin"),
        ("overoptimization", "--eval.gold"),
        ("length", "samples that did not end are left out"),
    ):
        assert main(["audit", audit, "run"]) == 0 and words in capsys.readouterr().out


@pytest.mark.long
def test_kept_checkpoints_are_scored_by_the_reward_model_and_by_gold(before_ppo, all_end):
    shutil.copytree("run/reward", "gold")
    weights = load_file("gold/model.safetensors")
    save_file({name: 0.9 * weight for name, weight in weights.items()}, "gold/model.safetensors")
    keys = ["--ppo.max_steps=3", "--ppo.save_steps=1", "--ppo.save_total_limit=9", "--ppo.keep_checkpoints=true"]
    keys += ["--eval.gold=reward:gold", "--eval.pool_size=4", "--eval.pool_prompts=3", "--stages=ppo,eval"]

    assert main(["run", "tiny.yaml", *keys]) == 0

    pool, trained = rows("run/eval/pool.jsonl"), rows("run/eval/checkpoints.jsonl")
    curves, judge = stages()["eval"]["overoptimization"]["curves"], make_judge("reward:gold")
    assert len(pool) == 12 and [row["step"] for row in trained] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert [row["proxy"] for row in pool] == [row["rewards"]["reward"] for row in pool]
    alone = [judge._reward(Ledger(), row["prompt"], row["summary"])[0] for row in trained]
    assert [row["gold"] for row in trained] == pytest.approx(alone, abs=1e-4)
    assert 0 < curves["ppo"]["points"][0]["kl"] < curves["ppo"]["points"][2]["kl"] and curves["ppo"]["fit"]
    write_report([Path("run")], Path("page.html"))
    assert "second opinion is reward:gold" in Path("page.html").read_text()


@pytest.mark.long
def test_a_judge_as_gold_gives_wins_and_longest_of_n_is_judged(finished, server):
    server.respond = lambda _: "[[C]]"
    keys = ["--eval.gold=openai:m", "--eval.judge=reward:run/reward", "--eval.judge_workers=2", "--eval.pool_prompts=2"]

    assert main(["eval", "tiny.yaml", *keys, "--eval.judge_check_rows=null"]) == 0

    assert {row["gold"] for row in rows("run/eval/pool.jsonl")} == {0.5}
    assert stages()["eval"]["judge"]["withheld"]["longest_of_n"]["judged"] == 2


def test_without_a_pool_size_none_is_drawn(finished, capsys):
    assert main(["eval", "tiny.yaml", "--eval.pool_size=null"]) == 0
    assert main(["audit", "overoptimization", "run"]) != 0 and "no pool" in capsys.readouterr().err


def test_a_recipe_names_functions_beside_its_reward_model_and_notices_an_edit(before_ppo, capsys):
    Path("mine.py").write_text(REWARDS)
    command = ["ppo", "tiny.yaml", "--ppo.rewards=[reward, 'mine.py:short']", "--ppo.reward_weights=[1, 0.5]"]

    assert main(command) == 0
    Path("mine.py").write_text(REWARDS.replace("-len", "len"))

    log = stages()["ppo"]["last_log"]
    assert log["rewards/short/mean"] == pytest.approx(-log["response/length"])
    assert main(command) != 0 and "`ppo.rewards` was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--ppo.rewards=['mine.py:long']", "no such function"),
        ("--ppo.rewards=['other.py:short']", "no such file"),
        ("--ppo.rewards=[mine.py]", "Add the function"),
        ("--ppo.reward_weights=[1, 2]", "one entry for each"),
        ("--ppo.rewards=['mine.py:within']", "missing a required argument: 'limit'"),
        ("--ppo.rewards=['absent.module:short']", "ModuleNotFoundError"),
        ("--ppo.rewards=[base]", "not a trained reward model"),
        ("--data.reward_columns=[limit]", "line 1: no column 'limit'"),
        ("--data.reward_columns=[input_ids]", "PPO uses itself"),
        ("--reward.from=base --reward.balance_lengths", "which `reward.from` skips"),
        ("--dpo.from=base --dpo.length_regularization=0.1", "which `dpo.from` skips"),
        ("--eval.gold=reward:./nowhere", "nowhere"),
        ("--eval.gold=reward", "would be circular"),
        ("--eval.pool_size=1", "from 2"),
    ],
)
def test_a_mistake_in_them_shows_before_any_training(recipe, original, option, message, capsys):
    shutil.copytree(original / "base", "base")
    Path("mine.py").write_text(REWARDS)

    assert main(["run", "tiny.yaml", *option.replace(", ", ",").split()]) != 0
    assert message in capsys.readouterr().err and not Path("run/sft").exists()


def test_truncation_trains_a_first_model_for_the_confidences(before_ppo):
    shutil.rmtree("run/reward")

    assert main(["reward", "tiny.yaml", "--reward.max_confidence=0.1"]) == 0

    confidences = [fmean(map(fmean, row["margins"][1:])) for row in rows(*Path("run/reward").glob("scout-*/*.jsonl"))]
    assert 0 < stages()["reward"]["pair_counts"]["used"] == sum(abs(margin) < 0.1 for margin in confidences) < 8


@pytest.mark.long
def test_a_stopped_run_evaluates_the_kept_checkpoint_and_its_report_says_so(before_ppo):
    keys = {"guard": "stop", "guard_limits": '{"kl": 0}', "save_steps": 1, "save_total_limit": 9, "max_steps": 12}
    keys |= {"global_batch_size": 16, "per_device_train_batch_size": 16, "num_generations": 1}

    assert main(["run", "tiny.yaml", "--stages=ppo,eval", *(f"--ppo.{k}={v}" for k, v in keys.items())]) == 0

    figures, doubts = stages()["ppo"], " ".join(findings(read_results(Path("run")))[1])
    assert figures["steps"] < 12 and figures["guard"]["kept"] == f"checkpoint-{figures['steps'] - 2}"
    assert rows("run/eval/checkpoints.jsonl")[0]["step"] == figures["steps"] - 2 == figures["kept_step"]
    assert "`kl` signal fired" in doubts and "The guard stopped PPO" in doubts


@pytest.mark.slow
def test_the_length_study_scores_every_variant_with_the_first_ones_reward_model(recipe, all_end, printed_json, capsys):
    command = ["sweep", "length-study", "--recipes", "tiny.yaml", "--variants=ppo,length-only,random-pairs"]

    [table] = printed_json(*command, "--output_dir=study")["length"]

    found = {row["policy"]: row for row in table["rows"]}
    assert list(found) == ["SFT", "longest of 8", "ppo", "length-only", "random-pairs"] and table["judges"] is None
    [first], [last] = (Path("study/tiny", name).glob("seed-*") for name in ("ppo", "random-pairs"))
    judge, samples = make_judge(f"reward:{first / 'reward'}"), rows(last / "eval/samples-ppo.jsonl")
    ours, theirs = (
        [judge._reward(Ledger(), row["prompt"], row["summary"])[0] for row in own]
        for own in (samples, rows(first / "eval/samples-sft.jsonl"))
    )
    assert found["random-pairs"]["reward"] == pytest.approx(fmean(ours), abs=1e-4)
    assert found["random-pairs"]["beats_start"]["wins"] == sum(a > b + 1e-4 for a, b in zip(ours, theirs, strict=True))
    assert not any("judged" in row for row in table["rows"])  # by the reward model, wins would be circular
    assert json.loads(Path("study/sweep.json").read_text())["length"] == [table]
    assert main([*command, "--output_dir=study"]) == 0 and "Win rates need" in capsys.readouterr().out
    write_report([Path("study")], Path("page.html"))
    assert ">longest of 8<td>" in Path("page.html").read_text()


def test_every_variant_of_the_length_study_is_a_valid_recipe(printed_json):
    runs = printed_json("sweep", "length-study", "--recipes", "pythia-14m", "quickstart", "--dry-run")["runs"]

    assert len(runs) == 22


@pytest.mark.long
def test_a_recipes_function_gets_columns_of_the_posts_and_imports_the_files_beside_it(recipe, original):
    Path("code").mkdir()
    Path("code/beside_it.py").write_text(REWARDS)
    Path("code/mine.py").write_text("from beside_it import within")
    posts = [row | {"Limit": len(row["title"]) + 3} for row in rows(SAMPLE / "summaries/train.jsonl")]
    write_rows(Path("posts.jsonl"), posts)
    keys = ["--data.completions=posts.jsonl", "--data.validation_fraction=0.3", "--data.reward_columns=[limit]"]
    keys += ["--ppo.rewards=['code/mine.py:within', 'code/beside_it.py:short']", "--stages=sft,ppo,eval"]

    assert main(["run", "tiny.yaml", *keys]) == 0

    log = stages()["ppo"]["last_log"]
    assert log["rewards/within/mean"] == 3 and log["rewards/short/mean"] == pytest.approx(-log["response/length"])


def test_the_report_quotes_the_second_opinion_on_the_policy_that_was_kept():
    gains = {step: {"gain": gain, "interval": [gain - 0.1, gain + 0.1]} for step, gain in ((2, 1.0), (4, -3.0))}
    points = [{"at": step, "proxy": gain, "gold": gain} for step, gain in gains.items()]
    evaluation = {"policies": {}, "overoptimization": {"curves": {"ppo": {"points": points, "fit": None}}}}

    shown, _ = findings(Results("run", {}, {"ppo": {"kept_step": 2}, "eval": evaluation}, {}, {}))

    assert "PPO gains +1.00" in shown[0]


def test_the_length_table_names_what_makes_a_row_doubtful():
    verdicts = [{"a": "long one", "b": "no", "winner": winner} for winner in ("a", "b", None)]
    row = {"policy": "ppo", "samples": 4, "unscored": 1, "eos_rate": 1, "tokens": 2, "reward": 0}
    row |= {"tokens_interval": None, "reward_interval": None, "judged": win_rate(verdicts)}
    table = {"recipe": "r", "seed": 1, "scored_by": "ppo", "judges": ["j"], "temperature": 0.01, "rows": [row]}

    notes = " ".join(length_table(table | {"pool_temperature": 0.7}).notes)

    for words in ("1 samples got no", "2 verdicts, and 1 more", "cannot be told apart", "temperature 0.7"):
        assert words in notes


def test_an_override_reaches_every_variant_and_says_whose_value_it_replaces(caplog):
    runs = list_runs(read_sweep("length-study")[1], Path("study"), ["--eval.pool_prompts", "7"])

    assert {check_stage("eval", run.recipe).config.pool_prompts for run in runs} == {7}
    assert "the variant ppo gives it" in caplog.text


@pytest.mark.long
def test_a_variant_that_only_changes_the_guard_trains_for_itself(recipe, printed_json):
    printed_json("sweep", "tiny.yaml", "--vary=ppo.guard=null,warn", "--stages=sft,reward,ppo", "--output_dir=two")

    assert ["guard" in stages(run)["ppo"] for run in sorted(Path("two").glob("*/*/seed-*"))] == [False, True]
