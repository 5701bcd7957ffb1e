"""A stage keeps its best checkpoint by prompts that it neither trains on nor is reported on."""

import json
from pathlib import Path

import pytest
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
