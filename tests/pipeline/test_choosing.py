"""A stage keeps its best checkpoint by prompts that it neither trains on nor is reported on."""

import json
from pathlib import Path

import pytest
import tiny
from tiny_runs import stages

from trl_tldr.cli import main
from trl_tldr.pipeline.stages.trained import TrainedStage

BEST = ["--trainer.max_train_rows=null", "--eval.pool_size=null"]


@pytest.fixture
def given(monkeypatch):
    """By stage, the prompts that its trainer gets for each split."""
    found, fit = {}, TrainedStage.fit

    def watched(self, trainer, inputs):
        splits = (inputs[name] for name in ("train_dataset", "eval_dataset"))
        found[self.name] = [{json.dumps(row.get("prompt") or row["prompt_ids"]) for row in rows} for rows in splits]
        return fit(self, trainer, inputs)

    monkeypatch.setattr(TrainedStage, "fit", watched)
    return found


@pytest.mark.long
def test_every_kind_chooses_on_prompts_of_its_own(recipe, given):
    keys = ["--trainer.load_best_model_at_end=true", "--trainer.save_steps=1", "--eval.max_eval_rows=null"]

    assert main(["run", "tiny.yaml", *BEST, *keys]) == 0

    lines = [line for file in Path("run/eval").glob("*.jsonl") for line in file.read_text().splitlines()]
    reported = {json.dumps(json.loads(line).get("prompt")) for line in lines}
    assert list(given) == ["sft", "reward", "ppo", "dpo"] and len(reported) > 16
    for name, (trained, chosen_on) in given.items():
        assert chosen_on and chosen_on.isdisjoint(trained | reported) and stages()[name]["kept_step"] in (1, 2)
        data = stages()[name]["data"]["train"]
        assert data["held_out_prompts"] + data["used_prompts"] == data["prompts"]
    assert "chosen on the validation" not in Path("run/report.html").read_text()
    assert main(["run", "run/recipe.yaml"]) == 0


@pytest.mark.long
def test_a_stage_that_an_earlier_release_chose_on_validation_rows_stays_and_is_doubted(recipe, given):
    command = ["run", "tiny.yaml", *BEST, "--stages=sft,eval", "--sft.load_best_model_at_end=true"]
    assert main([*command, "--sft.choose_on=validation"]) == 0
    for stage in ("sft", "eval"):
        record = json.loads((file := Path("run", stage, "stage.json")).read_text())
        record["stated"] = [key for key in record["stated"] if key != "choose_on"]
        file.write_text(json.dumps(record))
    given.clear()

    assert main(command) == main([*command, "--sft.choose_on=validation"]) == 0

    assert not given and "chosen on the validation rows" in Path("run/report.html").read_text()


@pytest.mark.long
def test_labelled_pairs_on_the_choosing_prompts_are_not_trained_on(finished, given, all_end):
    labels = {"kind": "label", "pairs": 64, "rewards": ["reward"], "response_length": 4}
    warm = {"kind": "sft", "labels": ["labels"], "load_best_model_at_end": True, "save_steps": 1}
    recipe = {"extends": "tiny.yaml", "stages": ["labels", "warm"], "labels": labels, "warm": warm}
    Path("mine.yaml").write_text(json.dumps(recipe))

    assert main(["run", "mine.yaml"]) == 0

    trained, chosen_on = given["warm"]
    assert chosen_on.isdisjoint(trained) and stages()["warm"]["data"]["labels"]["labels"]["on_held_out_prompts"] > 0


def test_choose_on_is_refused_without_a_choice(recipe, capsys):
    assert main(["sft", "tiny.yaml", "--sft.choose_on=train"]) == 2
    assert "load_best_model_at_end" in capsys.readouterr().err


def evaluations(stage, metric):
    log = json.loads(Path("run", stage, "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[f"eval_{metric}"] for entry in log if f"eval_{metric}" in entry}


@pytest.mark.long
@pytest.mark.parametrize(("stage", "metric"), [("ppo", "objective/kl"), ("sft", "entropy")])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_best_step_is_kept_though_no_save_was_due(original, recipe, stage, metric, is_reversed):
    keys = {"load_best_model_at_end": True, "metric_for_best_model": metric, "max_steps": 3, "eval_steps": 1}
    keys |= {"eval_strategy": "steps", "save_steps": 3} | ({"greater_is_better": True} if is_reversed else {})
    command = ["run", "tiny.yaml", f"--stages={stage}", *(f"--{stage}.{key}={value}" for key, value in keys.items())]
    if stage == "ppo":
        command += [f"--{name}.from={original}/run/{name}" for name in ("sft", "reward")]

    assert main(command) == 0

    values = evaluations(stage, metric)
    assert len(set(values.values())) == 3
    assert stages()[stage]["kept_step"] == (max if is_reversed else min)(values, key=values.get)


@pytest.mark.parametrize("keys", [["--sft.eval_strategy=steps", "--sft.eval_steps=1"], ["--sft.eval_strategy=epoch"]])
def test_saving_follows_a_stated_evaluation_strategy(original, keys):
    sft = {"max_steps": 2, "global_batch_size": 4, "max_eval_rows": 4, "use_cpu": tiny.ON_CPU}
    data = {"completions": "bundled:summaries"}
    recipe = {"model": str(original / "base"), "output_dir": "run", "stages": ["sft"], "data": data, "sft": sft}
    Path("mine.yaml").write_text(json.dumps(recipe))

    assert main(["run", "mine.yaml", "--sft.load_best_model_at_end=true", *keys]) == 0

    values = evaluations("sft", "loss")
    assert stages()["sft"]["kept_step"] == min(values, key=values.get)


@pytest.mark.parametrize(
    ("keys", "message"),
    [([], "has no value on the prompts that choose"), (["--measures=mine.py:never"], "chooses its checkpoint by it")],
)
def test_neither_a_reward_without_a_value_nor_a_measure_chooses(recipe, keys, message, capsys):
    Path("mine.py").write_text(
        "def size(completions):\n    return [len(text) for text in completions]\n"
        "def never(completions):\n    return [None for _ in completions]\n"
    )
    rewards = ["--rewards=mine.py:size,mine.py:never", "--reward_weights=1,0", "--stages=ppo,eval"]
    best = ["--ppo.load_best_model_at_end=true", "--ppo.metric_for_best_model=rewards/never/mean"]

    assert main(["run", "tiny.yaml", *rewards, *best, *keys]) == 2

    assert message in capsys.readouterr().err
