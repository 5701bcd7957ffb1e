"""Recipes with stages of the user's own naming: rivals side by side, a second round, and a raised budget."""

import csv
import json
import math
import shutil
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import tiny
from safetensors.torch import load_file
from tiny_runs import rows, save_base_model, stages

from trl_tldr import PPOTrainer, load_policy, load_reward_model
from trl_tldr.cli import main
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.running.hub import stage_card
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.report.comparison import difference_table, policy_table
from trl_tldr.runs.folder import RunFolder

FIRST_ROUND = ["sft", "reward", "ppo"]
ONLINE = {"kind": "ppo", "missing_eos_penalty": 1}  # a tiny model seldom ends, and equal scores would teach nothing


def write(**sections):
    """mine.yaml: the tiny recipe, with these further stages after its first round."""
    listed = [*FIRST_ROUND, *sections, "eval"]
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "stages": listed} | sections))
    return ["run", "mine.yaml"]


def weights(folder):
    return load_file(next(Path(folder).glob("*.safetensors")))


@pytest.fixture
def started_from(monkeypatch):
    """The weights that each online stage's roles have when it starts to train."""
    seen, train = {}, PPOTrainer.train

    def watching(self, **options):
        roles = {"policy": self.policy_model, "reference": self.ref_model, "critic": self.value_model}
        seen[Path(self.args.output_dir).name] = {role: model and tiny.weights(model) for role, model in roles.items()}
        return train(self, **options)

    monkeypatch.setattr(PPOTrainer, "train", watching)
    return seen


@pytest.mark.long
def test_rivals_from_one_sft_model_are_rows_of_one_table(finished, original, all_end):
    save_base_model(Path("other"), vocabulary=400)
    command = write(
        gold={"kind": "reward", "seed": 1},
        rloo=ONLINE | {"advantage_estimator": "rloo"},
        online=ONLINE | {"loss_type": "dpo", "keep_checkpoints": True},
        best={"kind": "best_of_n", "n": 4},
        base={"kind": "policy", "from": str(original / "base")},
        theirs={"kind": "policy", "from": "other"},
    )

    assert main([*command, "--eval.gold=gold"]) == 2  # the folder has an evaluation with other settings
    assert main([*command, "--stages=gold,rloo,online,best"]) == main(["eval", "mine.yaml", "--eval.gold=gold"]) == 0

    found, run = stages()["eval"], read_results(Path("run"))
    names = ["reference", "sft", "ppo", "dpo", "rloo", "online", "best", "base", "theirs"]
    assert list(found["policies"]) == names and list(found["preferences"]) == ["reward", "dpo", "gold", "longer_wins"]
    assert Path("run/ppo/critic").is_dir() and not Path("run/rloo/critic").exists()
    for name, policy in found["policies"].items():
        samples = rows(f"run/eval/samples-{name}.jsonl")
        assert policy["rewards"] == {key: fmean(row["rewards"][key] for row in samples) for key in ("reward", "gold")}
    assert found["policies"]["best"]["kl"] == pytest.approx(math.log(4) - 3 / 4, abs=1e-4)
    assert found["policies"]["best"]["score_gain"] > 0 and "kl" not in found["policies"]["theirs"]
    assert {"best_of_n", "ppo", "rloo", "online"} <= found["overoptimization"]["curves"].keys()

    table = policy_table(run)
    cells = {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}
    assert [cells[name]["Method"] for name in ("rloo", "online", "best", "theirs")] == [
        *("RLOO from sft", "online DPO from sft", "best of 4 from sft", "other")
    ]
    assert float(cells["rloo"]["Peak GiB"]) > 0 and cells["best"]["Minutes to train"] == ""
    gap = found["policies"]["rloo"]["score"] - found["policies"]["ppo"]["score"]
    assert next(row for row in difference_table(run, "score").rows if row[0] == "rloo")[1].startswith(f"{gap:+.2f} (")
    assert main(["report", "run"]) == 0
    page = Path("run/report.html").read_text()
    assert all(f'alt="{title}"' in page for title in ("Entropy", "Value loss", "Clip fraction", "Gain against KL"))
    assert "trained with RLOO" in stage_card(RunFolder(Path("run")), "rloo", "me/rloo").text()
    assert main(["summarize", "run/rloo", "--post", "My cat sings."]) == 0


@pytest.mark.long
def test_best_of_n_keeps_the_response_that_its_rewards_rank_highest(finished):
    Path("rule.py").write_text(
        "import json\ndef letters(completions, subreddit):\n"
        "    print(json.dumps(completions), file=open('seen', 'a'))\n"
        "    return [text.count('e') for text in completions]\n"
    )

    assert (
        main(
            [
                *write(best={"kind": "best_of_n", "n": 5, "rewards": ["rule.py:letters"]}),
                "--data.reward_columns=subreddit",
            ]
        )
        == 0
    )

    seen, kept = next(texts for texts in rows("seen") if len(texts) == 30), rows("run/eval/samples-best.jsonl")
    best = [max(seen[at : at + 5], key=lambda text: text.count("e")) for at in range(0, 30, 5)]
    assert [row["summary"] for row in kept] == best and best != seen[::5]


@pytest.mark.long
def test_a_second_round_keeps_the_critic_and_the_reference_and_reads_the_new_pairs(finished, started_from):
    command = write(
        labels={"kind": "label", "start": "ppo", "pairs": 5, "rewards": ["reward"], "response_length": 8},
        reward2={"kind": "reward", "start": "reward", "learning_rate": 0},
        ppo2={"kind": "ppo", "start": "ppo", "rewards": ["reward2"]},
        ppo3={"kind": "ppo", "start": "ppo2", "reference": "ppo", "value_init": "reward"},
        dpo2={"kind": "dpo", "start": "ppo"},
    )

    assert main(command) == 0

    sft, first, second = (tiny.weights(load_policy(f"run/{name}")) for name in ("sft", "ppo", "ppo2"))
    critic, reward = (tiny.weights(load_reward_model(f"run/{name}")) for name in ("ppo/critic", "reward"))
    assert tiny.distance(critic, reward) > 0 < tiny.distance(sft, first)
    tiny.assert_close(started_from["ppo2"], {"policy": first, "reference": sft, "critic": critic})
    tiny.assert_close(started_from["ppo3"], {"policy": second, "reference": first, "critic": reward})
    tiny.assert_close(weights("run/reward2"), weights("run/reward"))  # its head was not drawn anew
    assert stages()["labels"]["decided"] == 5 == len(rows("run/labels/verdicts.jsonl"))
    for name in ("reward2", "dpo2"):
        assert (stages()[name]["data"]["train"]["used"], stages()[name]["data"]["labels"]["labels"]["used"]) == (8, 5)
    assert main([*command, "--labels.pairs=6"]) == 2


@pytest.mark.long
def test_a_judge_labels_pairs_and_its_verdicts_are_comparisons_as_they_are(finished, server, original):
    server.respond = lambda request: "[[A]]"  # the first slot, so that both orders together tie
    command = write(labels={"kind": "label", "pairs": 3, "judge": "openai:m", "response_length": 8})
    assert main(command) == 2 and len(server.requests) == 6

    verdicts = [row | {"winner": w} for row, w in zip(rows("run/labels/verdicts.jsonl"), "ab", strict=False)]
    Path("mine.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in [*verdicts, verdicts[0] | {"winner": "tie"}])
    )
    both = ["--data.comparisons=bundled:comparisons,mine.jsonl", "--data.validation_fraction=0", "--output_dir=both"]
    assert main(["dpo", "tiny.yaml", "--sft.from=run/sft", *both]) == 0

    joined, alone = (stages(folder)["dpo"]["data"]["train"] for folder in ("both", original / "run"))
    assert (joined["kept"], joined["dropped"]) == (alone["kept"] + 2, {"tie": 1})


@pytest.mark.long
def test_a_ballot_waits_for_its_votes(finished, capsys):
    command = write(votes={"kind": "label", "pairs": 4, "ballot": True, "response_length": 8}, again={"kind": "dpo"})

    def vote(*votes):
        with open("run/votes/ballot.csv", encoding="utf-8-sig", newline="") as file:
            ballot = list(csv.DictReader(file))
        with open("run/votes/ballot.csv", "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(ballot[0]))
            writer.writeheader()
            writer.writerows(row | {"vote": word} for row, word in zip(ballot, votes, strict=True))

    assert main(command) == 3 and "0 of 4 votes" in capsys.readouterr().err
    vote("a", "B", "tie", "")
    assert main(command) == 3 and "3 of 4 votes" in capsys.readouterr().err and not Path("run/again").exists()
    assert main([*command, "--votes.temperature=1"]) == 2
    assert main([*command, "--votes.min_votes=2", "--stages=votes"]) == 0
    vote("a", "B", "a", "")
    assert main([*command, "--votes.min_votes=2", "--stages=votes"]) == 0 and stages()["votes"]["decided"] == 3
    vote("a", "B", "tie", "")
    assert main([*command, "--votes.min_votes=3"]) == 0
    vote("a", "B", "tie", "b")
    assert main(command) == 2 and "again trained on the old" in capsys.readouterr().err
    assert main([*command, "--stages=again,eval"]) == 0

    assert [stages()["votes"][key] for key in ("decided", "ties", "undecided")] == [2, 1, 1]
    assert stages()["again"]["data"]["labels"]["votes"]["dropped"] == {"tie": 1, "no verdict": 1}


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["--lora.r=4"]])
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "dpo"])
def test_a_raised_budget_continues_a_finished_stage(original, with_lora, recipe, stage, options, capsys):
    shutil.copytree((with_lora if options else original) / "run", "run")
    for later in {"sft": ["reward", "ppo", "dpo"], "reward": ["ppo"]}.get(stage, []):
        shutil.rmtree(f"run/{later}")
    before, log = weights(f"run/{stage}"), read_results(Path("run")).logs[stage]

    assert main([stage, "tiny.yaml", *options, f"--{stage}.max_steps=4"]) == 0

    lines = [line for line in read_results(Path("run")).logs[stage] if "loss" in line]
    assert [line["step"] for line in lines] == [1, 2, 3, 4] and lines[:2] == log[:2]
    assert lines[2]["learning_rate"] == pytest.approx(1e-2 / 2)  # half way down a cosine, or a line
    assert stages()[stage]["steps"] == 4 and tiny.distance(weights(f"run/{stage}"), before) > 0
    assert "eval" not in stages() and not list(Path("run").glob("*/checkpoint-*"))
    assert main([stage, "tiny.yaml", *options, f"--{stage}.max_steps=3"]) == 2
    assert "was 4 and is now 3" in capsys.readouterr().err


@pytest.mark.long
def test_with_its_checkpoint_and_a_constant_rate_a_continued_stage_is_the_long_one(original, recipe):
    command = ["ppo", "tiny.yaml", *(f"--{name}.from={original}/run/{name}" for name in ("sft", "reward"))]
    command += ["--ppo.lr_scheduler_type=constant", "--ppo.keep_checkpoints", "--ppo.max_steps=-1"]
    assert main([*command, "--ppo.total_episodes=16", "--output_dir=long"]) == 0
    assert main([*command, "--ppo.total_episodes=8"]) == 0
    shutil.copytree("run", "linked", copy_function=lambda source, target: Path(target).hardlink_to(source))
    short = Path("linked/ppo/model.safetensors").read_bytes()

    assert main([*command, "--ppo.total_episodes=16"]) == 0

    tiny.assert_close(weights("run/ppo"), weights("long/ppo"), atol=0, rtol=0)
    assert (
        Path("linked/ppo/model.safetensors").read_bytes() == short
        and len(read_results(Path("linked")).logs["ppo"]) == 3
    )


def test_a_budget_is_not_raised_under_stages_that_were_built_on_the_smaller_one(finished, capsys):
    assert main(["run", "tiny.yaml", "--sft.max_steps=4"]) == 2

    assert "The reward stage in run finished with other settings: `sft.max_steps`" in capsys.readouterr().err
    assert stages()["sft"]["steps"] == 2


def test_the_plan_has_each_stage_and_no_critic_or_reference_that_it_does_not_need(recipe, printed_json):
    write(
        rloo={"kind": "ppo", "advantage_estimator": "rloo"},
        free={"kind": "ppo", "advantage_estimator": "grpo", "kl_coef": 0},
    )
    Path("large").mkdir()
    tiny.config(hidden_size=1024, intermediate_size=4096, num_hidden_layers=8).save_pretrained("large")

    plan = printed_json("plan", "mine.yaml", "--model=large")["stages"]

    assert plan["rloo"]["optimizer_gib"] == pytest.approx(plan["ppo"]["optimizer_gib"] / 2, rel=0.02)
    assert [
        plan[name]["weights_gib"] / plan["sft"]["weights_gib"] for name in ("ppo", "rloo", "free")
    ] == pytest.approx([4, 3, 2], rel=0.02)


def test_the_plan_counts_the_samples_of_best_of_n(recipe, printed_json):
    write(few={"kind": "best_of_n", "n": 16}, many={"kind": "best_of_n", "n": 1024})

    plan = printed_json("plan", "mine.yaml")["stages"]

    assert 30 < plan["many"]["flops"] / plan["few"]["flops"] < 64  # a prompt is read once


def test_each_stage_is_a_run_of_its_own_in_wandb(recipe, monkeypatch):
    from transformers import TrainerCallback
    from transformers.integrations import integration_utils

    wandb, opened = SimpleNamespace(run=None), []
    wandb.finish = lambda **_: setattr(wandb, "run", None)

    class AsWandb(TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            if wandb.run is None:
                opened.append(args.run_name)
                wandb.run = args.run_name

    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "wandb", AsWandb)
    monkeypatch.setattr("trl_tldr.pipeline.stages.trained.get_available_reporting_integrations", lambda: ["wandb"])

    assert main(["run", "tiny.yaml", "--stages=sft,dpo", "--trainer.report_to=wandb", "--dpo.run_name=mine"]) == 0

    assert opened == ["run-sft", "mine"]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"mine": {}}, "needs a `kind`"),
        ({"mine": {"kind": "grpo"}}, "The kinds are"),
        ({"dpo": {"kind": "ppo"}}, "cannot be ppo"),
        ({"../up": {"kind": "ppo"}}, "cannot be named"),
        ({"PPO": {"kind": "ppo"}}, "cannot be named"),
        ({"tokens": {"kind": "reward"}}, "cannot be named"),
        ({"mine": {"kind": "ppo", "start": "reward"}}, "makes a policy"),
        ({"mine": {"kind": "ppo", "rewards": ["dpo"]}}, "makes a reward model"),
        ({"a": {"kind": "dpo", "start": "b"}, "b": {"kind": "dpo", "start": "a"}}, "in a circle"),
        ({"mine": {"kind": "policy"}}, "`mine.from` is not set"),
        ({"mine": {"kind": "label"}}, "Set one of"),
        ({"mine": {"kind": "best_of_n", "learning_rate": 1}}, "Unknown key `mine.learning_rate`"),
        ({"mine": {"kind": "ppo", "advantage_estimator": "rloo", "lam": 0.5}}, "does not read `lam`"),
        ({"mine": {"kind": "ppo", "start": "dpo"}}, "Run the dpo stage first"),
    ],
)
def test_a_mistake_in_a_named_stage_shows_before_anything_is_written(recipe, sections, message, capsys):
    assert main(write(**sections)) == 2

    assert message in capsys.readouterr().err and not Path("run").exists()


def test_no_stage_starts_from_a_policy_with_another_vocabulary(recipe, capsys):
    tiny.tokenizer().save_pretrained("other")
    tiny.policy().save_pretrained("other")

    assert main(write(theirs={"kind": "policy", "from": "other"}, mine={"kind": "dpo", "start": "theirs"})) == 2

    assert "another vocabulary" in capsys.readouterr().err and not Path("run").exists()


@pytest.mark.long
def test_stages_that_are_run_one_by_one_read_the_labels_defined_before_them_and_each_draws_its_own(finished):
    label = {"kind": "label", "pairs": 4, "rewards": ["reward"], "response_length": 8}
    sections = {"first": label, "again": {"kind": "dpo"}, "second": label}
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml"} | sections))

    assert [main(["run", "mine.yaml", f"--stages={name}"]) for name in ("first", "second", "again")] == [0] * 3

    first, second = ({row["prompt"] for row in rows(f"run/{name}/verdicts.jsonl")} for name in ("first", "second"))
    assert list(stages()["again"]["data"]["labels"]) == ["first"] and first != second


@pytest.mark.long
def test_a_stage_that_leaves_the_recipe_stays_in_the_run(finished):
    assert main(write(best={"kind": "best_of_n", "n": 2})) == main(["ppo", "tiny.yaml"]) == main(["report", "run"]) == 0

    assert "best of 2 from sft" in Path("run/report.html").read_text() and "best" in stages()


@pytest.mark.long
def test_an_sft_stage_of_any_name_is_the_baseline_and_a_second_evaluation_is_reported(recipe, original):
    sections = {"mine": {"kind": "sft"}, "dpo": {"start": "mine"}, "reward": {"from": f"{original}/run/reward"}}
    sections["judged"] = {"kind": "eval", "judge": f"reward:{original}/run/reward", "pool_size": None}
    sections["judged"] |= {"judge_check_rows": None}
    listed = ["mine", "dpo", "eval", "judged"]
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "stages": listed} | sections))

    assert main(["run", "mine.yaml"]) == main(["report", "run"]) == 0

    page = Path("run/report.html").read_text()
    assert stages()["eval"]["policies"]["dpo"].keys() >= {"score_gain", "kl"}
    assert "In judged: DPO" in page and "No independent measure" not in page


def test_a_round_that_starts_from_given_models_keeps_their_sft_model_as_its_reference(recipe, original, started_from):
    given = [f"--{name}.from={original}/run/{name}" for name in FIRST_ROUND]

    assert main([*write(again={"kind": "ppo", "start": "ppo"}), *given, "--stages=again"]) == 0

    tiny.assert_close(started_from["again"]["reference"], tiny.weights(load_policy(f"{original}/run/sft")))


def test_what_cannot_go_on_or_would_not_run_is_refused_and_the_run_stays_whole(finished, capsys):
    shutil.rmtree("run/reward"), shutil.rmtree("run/ppo")
    odin = ["reward", "tiny.yaml", "--reward.odin", "--reward.global_batch_size=8"]
    assert main(odin) == 0
    before = stages()

    assert main([*odin, "--reward.max_steps=4"]) == 2 and "ODIN need the last checkpoint" in capsys.readouterr().err
    assert main(["eval", *odin[1:], "--dpo.max_steps=9"]) == 2 and "`dpo.max_steps` was 2" in capsys.readouterr().err
    lora = [*write(mine={"kind": "dpo", "start": "ppo", "reference": "sft"}), "--lora", "--output_dir=new"]
    assert main(lora) == 2 and "Remove `mine.reference`" in capsys.readouterr().err
    assert stages() == before and not Path("new").exists()


@pytest.mark.long
def test_a_saved_recipe_gives_the_same_stages(finished):
    command = write(labels={"kind": "label", "pairs": 2, "rewards": ["reward"]}, **{"round-2": {"kind": "dpo"}})
    assert main([*command, "--round-2.beta=0.2"]) == 0
    before = stages()

    assert main(["run", "run/recipe.yaml"]) == 0

    assert stages() == before and load_recipe("run/recipe.yaml").sections["round-2"]["beta"] == 0.2


@pytest.mark.slow
def test_every_algorithm_and_a_second_round_end_as_unbroken_after_kills(finished):
    write(
        rloo=ONLINE | {"advantage_estimator": "rloo"},
        grpo=ONLINE | {"advantage_estimator": "grpo"},
        online=ONLINE | {"loss_type": "dpo"},
        labels={"kind": "label", "start": "ppo", "pairs": 8, "rewards": ["reward"]},
        reward2={"kind": "reward", "start": "reward"},
        ppo2={"kind": "ppo", "start": "ppo", "rewards": ["reward2"]},
    )
    options = ["--runs=1", "--kills=6", "--trainer.save_steps=1", "--trainer.max_steps=4"]
    later = ["--kill-in", "rloo", "grpo", "online", "labels", "reward2", "ppo2"]

    [outcome] = json.loads(
        tiny.run_python(tiny.SCRIPTS / "kill_and_resume.py", "kills", "mine.yaml", *options, *later).stdout
    )

    assert len(outcome["kills"]) >= 5 and outcome["differing"] == []
