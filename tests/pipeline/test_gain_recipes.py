"""A teacher in a recipe, and the recipes that promise a gain: with their real models."""

import json
import os
from pathlib import Path

import pytest
import tiny
import tiny_chat
from tiny_runs import save_base_model, stages

from trl_tldr.cli import main
from trl_tldr.pipeline.context.dependencies import dependencies
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.recipe.stage import stages_without_configs

RECIPE = f"""
model: base
output_dir: run
stages: [rl, eval]
data: {{prompts: prompts}}
rl: {{kind: ppo, teacher: teacher, kl_coef: 0, max_steps: 2, global_batch_size: 4, response_length: 3,
  num_sample_generations: 0, learning_rate: 1e-2, use_cpu: {tiny.ON_CPU}}}
"""


@pytest.fixture
def task():
    for folder, seed in (("base", 0), ("teacher", 5)):
        tiny.tokenizer().save_pretrained(folder)
        tiny.policy(seed=seed).save_pretrained(folder)
    prompts = [{"prompt": f"w{number} w3"} for number in range(4, 16)]
    tiny_chat.write("prompts", train=prompts[:8], validation=prompts[8:])
    Path("task.yaml").write_text(RECIPE)
    Path("rule.py").write_text("def even(completion_ids):\n    return [sum(ids) % 2 for ids in completion_ids]\n")


@pytest.mark.long
def test_a_teacher_alone_trains_and_a_changed_one_is_noticed(task, capsys):
    assert main(["run", "task.yaml"]) == 0
    assert main(["run", "run"]) == 0  # from the recipe that it saved

    assert stages()["rl"]["last_log"]["objective/teacher_kl"] and not Path("run/rl/value_model").exists()
    assert stages()["eval"]["policies"]["rl"]["kl"] > 0
    tiny.policy(seed=6).save_pretrained("teacher")
    assert main(["run", "task.yaml"]) == 2
    assert "rl.teacher" in capsys.readouterr().err


def test_each_pair_of_gspos_clips_is_another_stage(task):
    def settings(clips):
        keys = {f"rl.{key}": value for key, value in ({"loss_type": "gspo"} | clips).items()}
        return json.dumps(
            dependencies("rl", stages_without_configs(load_recipe("task.yaml", keys | {"rewards": ["rule.py:even"]}))),
            sort_keys=True,
        )

    clips = [{}, {"cliprange": 3e-4}, {"cliprange": 0.2}, {"cliprange": 0.2, "cliprange_high": 4e-4}]
    assert len(set(map(settings, clips))) == 4


@pytest.mark.long
@pytest.mark.parametrize("lora", [[], ["--lora.r=2"]])
def test_a_stage_teaches_beside_a_reward_with_cispo_and_dynamic_sampling(task, lora):
    keys = {"teacher": "wise", "loss_type": "cispo", "dynamic_sampling": True, "num_generations": 2}
    words = [f"--rl.{key}={value}" for key, value in keys.items()] + ["--wise.kind=policy", "--wise.from=teacher"]

    assert main(["run", "task.yaml", "--rewards=rule.py:even", "--stages=wise,rl", *words, *lora]) == 0

    assert {"objective/teacher_kl", "rewards/even/mean", "sampling/rounds"} <= stages()["rl"]["last_log"].keys()


@pytest.mark.parametrize(("teacher", "message"), [("other", "another vocabulary"), ("nowhere/", "Cannot load")])
def test_an_unfit_teacher_is_refused_before_any_stage(task, teacher, message, capsys):
    save_base_model(Path("other"))

    assert main(["run", "task.yaml", f"--rl.teacher={teacher}"]) == 2
    printed = capsys.readouterr().err
    assert message in printed and "== rl ==" not in printed


def real_data(name):
    if "TRL_TLDR_DATA" not in os.environ:
        pytest.skip("needs TRL_TLDR_DATA")
    return Path(os.environ["TRL_TLDR_DATA"], name)


@pytest.mark.slow
def test_sentiment_rises_by_a_measure_that_it_never_trained_on():
    assert main(["run", "sentiment", f"--data.prompts={real_data('imdb')}"]) == 0

    evaluation = stages("runs/sentiment")["eval"]
    by_reward = evaluation["policies"]["rl"]["by_reward"]
    assert by_reward["positive_by_lexicon"]["gain"] > 0.3
    assert by_reward["log_perplexity"]["gain"] < 0.262  # the logarithm of 1.3
    assert evaluation["collapsed"] == [] == stages("runs/sentiment")["rl"]["guard"]["alarms"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["instructions-cpu", "instructions"])
def test_the_instructions_recipes_take_a_step_and_a_test_set(recipe):
    few = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.prompts": real_data("instructions")}
    few |= {
        "drafts.pairs": 4,
        "drafts.response_length": 48,
        "rl.max_steps": 1,
        "rl.global_batch_size": 8,
        "rl.response_length": 8,
    }
    few |= {"eval.max_eval_rows": 2, "eval.response_length": 8, "output_dir": "run"}
    test = ["--stages=test", "--test.kind=eval", f"--test.prompts={real_data('ifeval')}"]

    assert main(["run", recipe, *(f"--{key}={value}" for key, value in few.items())]) == 0
    assert main(["run", "run", *test, "--test.max_eval_rows=2"]) == 0

    for evaluation in ("eval", "test"):
        assert {"follows_instructions", "relevance"} <= stages()[evaluation]["policies"]["rl"]["by_reward"].keys()
    assert json.loads(Path("run/rl/trainer_state.json").read_text())["global_step"] == 1
