"""Recipes, overrides and the commands that load no model."""

import json
from pathlib import Path

import pytest
import tiny
import yaml
from transformers import HfArgumentParser

from trl_tldr import DataConfig, DPOConfig, PPOConfig, RewardConfig, SFTConfig
from trl_tldr.cli import main
from trl_tldr.details import DETAILS
from trl_tldr.errors import UserError
from trl_tldr.models.devices import has_triton
from trl_tldr.pipeline.context.dependencies import dependencies
from trl_tldr.pipeline.recipe.files import shipped_recipes
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.recipe.stage import resolved_recipe
from trl_tldr.pipeline.stages.base import check_stages

CONFIGS = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig, "dpo": DPOConfig}


def configs(name, *overrides):
    recipe = load_recipe(name, overrides)
    return {stage: checked.config for stage, checked in check_stages(recipe).items()} | {"data": recipe.data}


@pytest.mark.parametrize("size", ["1b", "2.8b", "6.9b"])
def test_paper_recipes_hold_the_published_values(size):
    sft, reward, ppo, dpo, evaluation, _ = configs(f"pythia-{size}").values()
    ppo.derive_sizes(116_722)

    assert load_recipe(f"pythia-{size}").model == f"EleutherAI/pythia-{size}-deduped"
    for stage, batch, decay in (
        (sft, 128, "cosine"),
        (reward, 64, "cosine"),
        (ppo, 512, "linear"),
        (dpo, 64, "cosine"),
    ):
        assert stage.per_device_train_batch_size * stage.gradient_accumulation_steps == batch
        assert stage.per_device_train_batch_size > 1 and stage.torch_compile == has_triton(stage.device)
        assert (stage.learning_rate, stage.adam_epsilon, stage.weight_decay) == (3e-6, 1e-5, 0.01)
        assert (stage.max_grad_norm, stage.warmup_steps, stage.seed, stage.lr_scheduler_type) == (0, 0, 44413, decay)
    assert (ppo.total_episodes, ppo.kl_coef, ppo.lam, ppo.temperature, dpo.beta) == (10**6, 0.05, 0.95, 0.7, 0.05)
    assert (ppo.num_generations, reward.group_by_prompt, dpo.group_by_prompt) == (1, False, False)
    assert (evaluation.temperature, evaluation.response_length) == (0.01, 53)


@pytest.mark.parametrize("name", ["pythia-410m", "pythia-160m", "pythia-14m", "quickstart"])
def test_small_recipes_share_prompts_in_fp32(name):
    stages = configs(name)

    assert stages["reward"].group_by_prompt and stages["dpo"].group_by_prompt and stages["ppo"].num_generations > 1
    assert not any(load_recipe(name).sections[stage]["bf16"] for stage in CONFIGS)
    assert load_recipe(name).model != "EleutherAI/pythia-160m-deduped"


def test_every_flag_of_the_25_details_has_its_value_in_the_paper_recipe_and_in_paper_configs():
    recipe, papers = configs("pythia-1b"), {name: config.paper() for name, config in CONFIGS.items()}
    papers["data"] = DataConfig.paper(completions=recipe["data"].completions, comparisons=recipe["data"].comparisons)

    assert len(DETAILS) == 25 and all(detail.flags or detail.figure for detail in DETAILS)
    for key, value in (flag for detail in DETAILS for flag in detail.flags.items() if flag[0] != "trainer.bf16"):
        section, name = key.split(".")
        for stage in CONFIGS if section == "trainer" else [section]:
            assert getattr(recipe[stage], name) == getattr(papers[stage], name) == value, key


def test_the_details_command_lists_all_25(capsys):
    main(["details", "--json"])
    assert [detail["number"] for detail in json.loads(capsys.readouterr().out)["details"]] == list(range(1, 26))
    main(["details"])
    assert "25. PPO: Advantages are whitened" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "20,000 values"),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
            "20,000 values",
        ),
        ("data: &own [*own]", "20,000 values"),
        ("data: " + "[" * 3000, "30 levels"),
    ],
    ids=["aliases", "merges", "itself", "brackets"],
)
def test_a_recipe_past_a_limit_is_refused(text, limit, capsys):
    Path("big.yaml").write_text(text)

    assert main(["run", "big.yaml"]) == 2 and f"over the limit of {limit}" in capsys.readouterr().err


def test_numbers_are_decimal(capsys):
    Path("mine.yaml").write_text("extends: quickstart\nseed: 010\nppo: {total_episodes: 1_024}", encoding="utf-16")

    assert (load_recipe("mine.yaml").seed, load_recipe("mine.yaml", ["--seed", "019"]).seed) == (10, 19)
    assert configs("mine.yaml")["ppo"].total_episodes == 1024 and main(["run", "mine.yaml", "--seed", "1:30"]) == 2


@pytest.mark.parametrize("key", ["activation_checkpointing", "gradient_checkpointing"])
@pytest.mark.parametrize("value", [True, False])
def test_checkpointing_goes_by_either_name(key, value):
    config = configs("quickstart", f"--trainer.{key}={value}")["ppo"]

    assert config.gradient_checkpointing is value and not config.checkpoints_only_if_needed


@pytest.mark.parametrize("name", shipped_recipes())
def test_resolved_recipe_gives_the_same_run(name):
    recipe = load_recipe(name, ["--seed", "7", "--ppo.missing_eos_penalty", "1", "--sft.save_strategy", "no"])
    Path("resolved.yaml").write_text(yaml.safe_dump(resolved_recipe(recipe, check_stages(recipe))))

    again = load_recipe("resolved.yaml")

    assert resolved_recipe(again, check_stages(again)) == resolved_recipe(recipe, check_stages(recipe))
    assert configs("resolved.yaml", "--seed", "8")["dpo"].seed == 8


@pytest.mark.parametrize(
    ("overrides", "stage", "field", "expected"),
    [
        (["--ppo.kl_coef", "1e-2"], "ppo", "kl_coef", 0.01),
        (["--ppo.kl-coef=0.5"], "ppo", "kl_coef", 0.5),
        (["--ppo.total_episodes", "1e3"], "ppo", "total_episodes", 1000),
        (["--ppo.missing_eos_score", "-2"], "ppo", "missing_eos_score", -2),
        (["--ppo.missing_eos_score", "null"], "ppo", "missing_eos_score", None),
        (["--ppo.missing_eos_score", "None"], "ppo", "missing_eos_score", None),
        (["--ppo.missing_eos_penalty", "1"], "ppo", "missing_eos_score", None),
        (["--ppo.num_train_epochs", "2"], "ppo", "total_episodes", None),
        (["--ppo.whiten_rewards"], "ppo", "whiten_rewards", True),
        (["--ppo.whiten_advantages", "False"], "ppo", "whiten_advantages", False),
        (["--ppo.gradient_accumulation_steps", "3"], "ppo", "gradient_accumulation_steps", 3),
        (["--trainer.learning_rate", "0.5"], "reward", "learning_rate", 0.5),
        (["--trainer.learning_rate", "0.5", "--dpo.learning_rate", "0.1"], "dpo", "learning_rate", 0.1),
        (["--sft.save_strategy", "no"], "sft", "save_strategy", "no"),
        (["--sft.run_name", "2024"], "sft", "run_name", "2024"),
        (["--sft.report_to", "none"], "sft", "report_to", []),
        (["--dpo.loss_type", "ipo"], "dpo", "loss_type", ["ipo"]),
        (["--data.template", "Q: {question}"], "data", "template", "Q: {question}"),
        (["--data.columns.completion", "2024"], "data", "columns", {"completion": "2024"}),
    ],
)
def test_overrides(overrides, stage, field, expected):
    assert getattr(configs("quickstart", *overrides)[stage], field) == expected


@pytest.mark.parametrize("stages", ["sft,dpo", "[sft, dpo]", "sft, dpo"])
def test_stages_can_be_listed_in_several_ways(stages):
    assert load_recipe("quickstart", ["--stages", stages]).stages == ["sft", "dpo"]


def test_recipes_still_load_after_a_script_has_parsed_its_arguments():
    HfArgumentParser(CONFIGS["sft"])

    assert configs("quickstart")["sft"].max_length is None


def test_recipe_as_people_save_it():
    Path("sub").mkdir()
    Path("sub/quickstart.yaml").write_text("extends: quickstart\nppo: {lam: 0.5}\n")
    text = "extends: quickstart.yaml\n\nsft:\n  learning_rate: 3e-5\n  save_strategy: no\n  packing: No\ndpo:\n"
    Path("sub/mine.yml").write_text(text, encoding="utf-8-sig", newline="\r\n")

    stages = configs("sub/mine.yml")

    assert (stages["sft"].learning_rate, stages["sft"].save_strategy, stages["sft"].packing) == (3e-5, "no", False)
    assert stages["ppo"].lam == 0.5 and Path(stages["ppo"].output_dir) == Path("runs/mine/ppo")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sft: {}\nsft: {}", "`sft` is given twice"),
        ("sft:\n\tlearning_rate: 1", "not valid YAML.*line 2"),
        ("- sft", "must hold `key: value` lines"),
        ("extends: other.yaml", "in a circle"),
        ("extends: pythia-1B", "Did you mean `pythia-1b`"),
        ("PPO: {}", "Did you mean `ppo`"),
        ("ppo: 3", "is a section of keys"),
        ("sft: {learning_rate: true}", "`sft.learning_rate` cannot be True"),
        ("quantization: 2bit", "`quantization` cannot be '2bit'"),
        ("lora: {rank: 8}", "Unknown key `lora.rank`"),
        ("lora: {r: 0}", "`lora.r` is 0"),
        ("{lora: false, quantization: 8bit}", "train only through an adapter"),
        ("lora: 16", "`lora` cannot be 16"),
    ],
)
def test_bad_recipe_names_its_fault(text, message):
    Path("bad.yaml").write_text(text)
    Path("other.yaml").write_text("extends: bad.yaml")

    with pytest.raises(UserError, match=message):
        configs("bad.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dpo.learning_rat", "1"], "Unknown key `dpo.learning_rat`. Did you mean `learning_rate`?"),
        (["--kl_coef", "1"], "goes in its section"),
        (["--eval.temperature", "hot"], "`eval.temperature` cannot be 'hot'"),
        (["--ppo.gamma", "2"], "In `ppo`: `gamma` is 2"),
        (["--ppo.num_generations", "5"], "not a multiple of `num_generations`"),
        (["--dpo.loss_type", "sigmiod"], "Did you mean `sigmoid`?"),
        (["--sft.lr_scheduler_type", "cosin"], "cosin is not a valid"),
        (["--sft.hub_token", "abc"], "set the HF_TOKEN environment variable"),
        (["--stages", "sft,rewrad"], "Did you mean `reward`?"),
        (["--stages", "ppo"], "`--reward.from`"),
        (["--stages", "eval"], "nothing to evaluate"),
        (["--data.comparisons", "null"], "reward needs `data.comparisons`"),
        (["--data.comparisons", "./missing.csv"], "missing.csv"),
        (["--model", "null"], "`model` is not set"),
        (["--dpo.report_to", "wanb"], "wanb, which is not an installed tracker"),
        (["--ppo.seed", "-1"], "`seed` is -1"),
        (["--ppo.metric_for_best_model", "score"], "objective/scores"),
        (["--dpo.f_divergence_type", "foo"], "Choose from reverse_kl"),
        (["--dpo.beta", "-1"], "`beta` is -1"),
        (["--dpo.sync_ref_model", "--dpo.precompute_ref_log_probs"], "changes the reference"),
        (["--dpo.lr_scheduler_type", "cosine_with_min_lr"], "min_lr"),
        (["--sft.packing"], "needs a `max_length`"),
        (["--sft.loss_type", "dft"], "Set `loss_average` to token"),
        (["--sft.max_steps", "0"], "no steps"),
        (["--sft.from", "runs/quickstart/sft"], "this run's own sft stage"),
        (["stray"], "Unexpected 'stray'"),
    ],
)
def test_a_mistake_exits_with_2_before_anything_loads_or_is_written(arguments, message, capsys):
    assert main(["run", "quickstart", "--model", "./not-a-model", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_several_gpus_without_a_launcher_are_refused(monkeypatch):
    monkeypatch.setattr("transformers.TrainingArguments.n_gpu", 2)

    with pytest.raises(UserError, match="sees 2 GPUs"):
        configs("quickstart")


def changed_stages(*overrides):
    def settings(*overrides):
        recipe = load_recipe("quickstart", overrides)
        stages = check_stages(recipe)
        return {name: dependencies(name, stages) for name in stages}

    before, after = settings(), settings(*overrides)
    return [name for name in before if before[name] != after[name]]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["--sft.learning_rate", "1"], ["sft", "reward", "ppo", "dpo"]),
        (["--reward.head_init", "default"], ["reward", "ppo"]),
        (["--dpo.seed", "42"], ["dpo"]),
        (["--data.max_comparison_length", "9"], ["reward", "ppo", "dpo", "eval"]),
        (["--eval.temperature", "1"], ["eval"]),
        (
            ["--ppo.max_tokens_per_pass", "9", "--trainer.per_device_train_batch_size", "2", "--eval.batch_size", "1"],
            [],
        ),
        (["--ppo.kl_coef", "0.05", "--trainer.logging_steps", "3", "--output_dir", "elsewhere"], []),
    ],
)
def test_a_setting_concerns_its_stage_and_those_built_on_it(overrides, expected):
    assert changed_stages(*overrides) == expected


def test_recipes_are_listed_shown_and_copied_without_overwriting(capsys):
    assert main(["recipes"]) == main(["recipes", "list"]) == 0
    assert capsys.readouterr().out.count("pythia-2.8b ") == 2
    main(["recipes", "show", "pythia-2.8b"])
    shown = capsys.readouterr().out

    assert main(["recipes", "copy", "pythia-2.8b"]) == 0
    assert Path("pythia-2.8b.yaml").read_text() == shown
    assert load_recipe("pythia-2.8b.yaml") == load_recipe("pythia-2.8b")
    assert main(["recipes", "copy", "quickstart", "pythia-2.8b.yaml"]) == 2
    assert Path("pythia-2.8b.yaml").read_text() == shown


def test_import_and_light_commands_load_no_torch():
    script = "import sys, trl_tldr.cli as c; c.main(['recipes']); c.main(['details']); print('torch' in sys.modules)"

    assert tiny.run_python("-c", script).stdout.endswith("False\n")


@pytest.mark.parametrize(
    ("name", "overrides", "rank", "bits"),
    [
        ("quickstart", [], None, None),
        ("quickstart", ["--lora"], 16, None),
        ("quickstart", ["--lora", "{r: 4}"], 4, None),
        ("quickstart", ["--quantization", "8-Bit"], 16, "8bit"),
        ("pythia-6.9b-8bit", ["--lora.lora_alpha", "8", "--quantization", "4"], 8, "4bit"),
        ("pythia-6.9b-8bit", ["--quantization", "null"], 8, None),
        ("pythia-6.9b-8bit", ["--lora", "false"], None, None),
        ("pythia-6.9b-8bit", ["--quantization", "none"], 8, None),
        ("quickstart", ["--lora.r", "64", "--lora"], 64, None),
        ("quickstart", ["--lora", "--lora.r", "64"], 64, None),
    ],
)
def test_lora_and_quantization_are_inherited_changed_and_turned_off(name, overrides, rank, bits):
    recipe = load_recipe(name, overrides)

    assert (recipe.lora and recipe.lora.r, recipe.quantization) == (rank, bits)


@pytest.mark.parametrize("earlier", ["gae", "grpo", "rloo"])
def test_another_estimator_keeps_the_recipes_own_averaging_and_whitening(earlier):
    own = {"advantage_estimator": earlier, "loss_average": "sequence", "whiten_advantages": True}
    Path("mine.yaml").write_text(json.dumps({"extends": "quickstart", "ppo": own}))

    ppo = configs("mine.yaml", "--ppo.advantage_estimator=grpo")["ppo"]

    assert (ppo.loss_average, ppo.whiten_advantages, ppo.critic_learning_rate) == ("sequence", True, None)


def test_in_a_shipped_recipe_another_estimator_brings_its_own_defaults():
    ppo = configs("quickstart", "--ppo.advantage_estimator=dr_grpo")["ppo"]

    assert (ppo.loss_average, ppo.whiten_advantages) == ("constant", False)
