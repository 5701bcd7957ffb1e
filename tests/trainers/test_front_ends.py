"""What `GRPOTrainer` and `RLOOTrainer` refuse, and what they do beyond giving TRL's numbers."""

import asyncio
import inspect
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
import trl
from datasets import Dataset
from front_ends import build, odd_lengths, prompts, saved_model, small_tokens, with_observations
from peft import LoraConfig
from tiny import assert_close
from tokenizers.models import WordLevel
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, TrainerCallback, TrainingArguments
from vllm_stand_in import serving

import trl_tldr
from trl_tldr import GRPOConfig, GRPOTrainer, load_policy
from trl_tldr.errors import UserError
from trl_tldr.runs.rollouts import SavedRollouts

NAMES = ("GRPO", "RLOO")
ELSEWHERE = ("Config", "Trainer")
MIGRATING = [Path(__file__).parents[2] / "docs" / page for page in ("migrating.md", "reference/trl.md")]


def trained(settings=None, name="GRPO", **arguments):
    trainer = build(trl_tldr, name, settings, **arguments)
    trainer.train()
    return trainer


def added_fields(name):
    inherited = {spec.name for spec in fields(TrainingArguments)}
    return [spec for spec in fields(getattr(trl, f"{name}Config")) if spec.name not in inherited]


@pytest.mark.parametrize("name", NAMES)
def test_the_signatures_and_defaults_are_trls(name):
    (our_config, our_trainer), (config, trainer) = (
        [getattr(package, name + part) for part in ELSEWHERE] for package in (trl_tldr, trl)
    )
    ours = {spec.name: spec.default for spec in fields(our_config)}

    def arguments(trainer):
        return [(one.name, one.default) for one in inspect.signature(trainer).parameters.values()]

    assert issubclass(our_config, config) and arguments(our_trainer) == arguments(trainer)
    differing = {
        spec.name for spec in fields(config) if spec.default is not MISSING and ours[spec.name] != spec.default
    }
    assert differing <= {"gradient_checkpointing"}  # on only if the memory needs it


@pytest.mark.parametrize("name", NAMES)
def test_each_of_trls_fields_is_honoured_or_refused_by_name_and_in_the_manual(name):
    config = getattr(trl_tldr, f"{name}Config")
    refused = [spec for spec in added_fields(name) if spec.name not in config.HONOURED]

    assert len(refused) > 5
    for spec in refused:
        value = not spec.default if isinstance(spec.default, bool) else 7
        with pytest.raises(UserError, match=f"does not support `{spec.name}`"):
            config(**tiny.QUIET, **{spec.name: value})
        assert any(f"`{spec.name}`" in page.read_text() for page in MIGRATING)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "sapo"}, "`loss_type` is 'sapo'"),
        ({"scale_rewards": "rank"}, "`scale_rewards` is 'rank'"),
        ({"loss_type": "cispo", "epsilon": 0.1}, "Leave `epsilon` out"),
        ({"use_liger_kernel": True}, "GRPO does not support `use_liger_kernel`"),
        ({"remove_unused_columns": True}, "`remove_unused_columns`"),
        ({"global_batch_size": 16}, "`global_batch_size`"),
        ({"sync_ref_model": True}, "no effect without `beta`"),
        ({"vllm_server_port": 1}, "no effect without `use_vllm`"),
        ({"use_vllm": True, "vllm_server_port": 1}, "does not read `vllm_server_port`"),
        ({"use_vllm": True, "top_k": 5}, "`top_k`.* biased"),
        ({"max_completion_length": None}, "`max_completion_length` is None"),
        ({"top_p": 1.5}, "`top_p` is 1.5"),
        ({"top_k": -1}, "`top_k` is -1"),
        ({"temperature": 0}, "`temperature` is 0"),
        ({"generation_batch_size": 8, "steps_per_generation": 2}, "disagree"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        GRPOConfig(**tiny.QUIET | settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tools": [len], "rollout_func": len}, "runs its own episodes"),
        ({"environment_factory": dict}, "needs a method `reset`"),
        ({"reward_funcs": None}, "needs `reward_funcs`"),
        ({"train_dataset": prompts(1)}, "has 1 prompts, but a rollout takes 2"),
        ({"train_dataset": prompts(1).to_iterable_dataset()}, "has 1 prompts, but a rollout takes 2"),
        ({"train_dataset": Dataset.from_dict({"text": ["w2"]})}, "column `prompt`"),
        ({"train_dataset": Dataset.from_dict({"prompt": ["w2"] * 2, "image": ["a.png"] * 2})}, "images"),
        ({"settings": {"chat_template_kwargs": {"short": True}}}, "plain text"),
        ({"rollout_func": lambda *_: {"prompt_ids": []}}, "`completion_ids` is missing"),
        ({"rollout_func": lambda asked, trainer: with_observations(asked[::4], trainer)}, "repeated"),
    ],
)
def test_an_argument_that_cannot_be_used_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        trained(**arguments)


@pytest.mark.parametrize("method", ["_generate_and_score_completions", "compute_loss"])
def test_a_subclass_may_not_replace_what_is_never_called(method):
    subclass = type("Mine", (GRPOTrainer,), {method: lambda *_: None})

    with pytest.raises(UserError, match=f"Mine replaces TRL's `{method}`"):
        subclass(saved_model(), small_tokens, train_dataset=prompts())


def test_trls_own_config_and_a_copy_of_ours_are_taken():
    @dataclass
    class Mine(trl.GRPOConfig):
        benchmark: str = "none"

    theirs = Mine(benchmark="math", **tiny.QUIET, gradient_accumulation_steps=2, beta=0.1, scale_rewards=False)

    args = GRPOTrainer(saved_model(), small_tokens, theirs, prompts()).args

    assert (args.beta, args.generation_batch_size, args.scale_rewards) == (0.1, 16, "none")
    assert args.benchmark == "math" and replace(args, beta=0.3).steps_per_generation == 2


def test_only_the_column_prompt_is_the_prompt_and_template_options_reach_it():
    tokenizer, seen = tiny.tokenizer(), []
    tokenizer.chat_template = "{% if short %}w9 {% endif %}" + tokenizer.chat_template
    chat = [{"role": "user", "content": "w5"}]
    rows = [{"prompt": chat, "system": "w7", "input_ids": [8]}] * 2
    record = tiny.Rollouts()

    def reward(prompts, completions, system):
        seen.append((prompts[0], completions[0][0]["role"], system[0]))
        return [float(number) for number in range(len(prompts))]

    settings = {"chat_template_kwargs": {"short": True}, "max_steps": 1}
    trained(settings, reward_funcs=reward, train_dataset=rows, processing_class=tokenizer, callbacks=[record])

    assert seen == [(chat, "assistant", "w7")]
    assert record.seen[0].sequences.prompts[0] == (9, 2, 5, tiny.EOS, 3)


@pytest.mark.parametrize("dataset", [prompts(5), prompts(6).to_iterable_dataset()], ids=["table", "stream"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(dataset):
    settings = {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 2, "steps_per_generation": 4}
    settings |= {
        "save_strategy": "steps",
        "save_steps": 4,
        "max_steps": 8,
        "optim": "adamw_torch",
        "num_generations": 8,
    }
    whole = trained(settings, train_dataset=dataset, scripted=False)

    resumed = build(trl_tldr, "GRPO", settings | {"output_dir": "again"}, train_dataset=dataset, scripted=False)
    resumed.train("out/checkpoint-4")

    assert_close(tiny.weights(resumed.model), tiny.weights(whole.model), atol=0, rtol=0)
    assert tiny.distance(tiny.weights(load_policy("out/checkpoint-4")), tiny.weights(whole.model)) > 1e-3


def test_prompts_that_fill_no_rollout_are_counted(caplog):
    trained({"max_steps": -1, "num_train_epochs": 1}, train_dataset=prompts(5))

    assert "1 prompts are left out of this epoch" in caplog.text


def test_async_rewards_run_together():
    arrived = set()

    def meeting(name):
        async def reward(completions, log_extra):
            arrived.add(name)
            log_extra("note", [name] * len(completions))
            for _ in range(200):
                await asyncio.sleep(0.01 * (len(arrived) < 2))
            return [float(len(arrived))] * len(completions)

        reward.__name__ = name
        return reward

    record = tiny.Rollouts()
    trainer = trained({"max_steps": 1}, reward_funcs=[meeting("one"), meeting("other")], callbacks=[record])

    assert tiny.logged(trainer, "rewards/one/mean") == tiny.logged(trainer, "rewards/other/mean") == [2]
    assert record.seen[0].log.columns == {"note": ["one"] * 8, "other/note": ["other"] * 8}


def test_completions_are_printed_and_saved_as_text(capsys):
    def reward(completions, log_extra):
        log_extra("remark", ["[/b]", 1] * 4)
        return [float(number % 4) for number in range(8)]

    settings = {"log_completions": True, "max_steps": 1, "scale_rewards": "none", "max_rollouts_mb": 1}
    trained(settings | {"generation_batch_size": 8}, reward_funcs=reward)

    table = pd.read_parquet("out/completions/completions_00001.parquet")
    assert list(table) == ["step", "prompt", "completion", "reward", "remark", "advantage"]
    assert table["advantage"].tolist() == [-1.5, -0.5, 0.5, 1.5] * 2 and "[/b]" in capsys.readouterr().out
    assert [row["completion"] for row in SavedRollouts(Path("out/rollouts")).read()] == table["completion"].tolist()


def test_a_callback_changes_weights_and_clips_as_in_trl():
    class Curriculum(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.reward_weights[1] *= 2
            trainer.epsilon_low, trainer.beta = 0.001, trainer.beta * 1.5

    weights, settings = [], {"num_iterations": 2, "beta": 0.1}
    for package in (trl, trl_tldr):
        trainer = build(package, "GRPO", settings, reward_funcs=[small_tokens, odd_lengths], callbacks=[Curriculum()])
        trainer.train()
        weights.append(tiny.weights(trainer.model))

    assert_close(*weights, atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="`top_k` cannot change"):
        trainer.top_k = 1


@pytest.mark.parametrize(("name", "value"), [("delta", 1.5), ("per_device_train_batch_size", 4), ("loss_type", "sapo")])
def test_a_field_that_is_set_on_a_finished_config_is_checked_too(name, value):
    args = GRPOConfig(**tiny.QUIET)
    setattr(args, name, value)

    with pytest.raises(UserError, match=f"`{name}`|batch size was changed"):
        GRPOTrainer(saved_model(), small_tokens, args, prompts())


def test_a_rollout_func_can_generate_and_evaluates_a_batch_at_a_time():
    sizes = []

    def generating(prompts, trainer):
        sizes.append(len(prompts))
        asked = trainer.processing_class(prompts)["input_ids"]
        rows = [torch.tensor([ids], device=trainer.model.device) for ids in asked]
        written = [trainer.model.generate(row, trainer.generation_config)[0, row.shape[1] :] for row in rows]
        return {"prompt_ids": asked, "completion_ids": written, "logprobs": None}

    trainer = build(trl_tldr, "GRPO", {"per_device_eval_batch_size": 8}, rollout_func=generating)

    assert 1 <= trainer.evaluate(prompts(3))["eval_completions/max_length"] <= 6 and sizes == [8, 4]


def test_rewards_get_the_parsed_reply_where_the_tokenizer_can_parse(monkeypatch):
    tokenizer, seen = tiny.tokenizer(), []
    tokenizer.response_template = {"any": "template"}
    monkeypatch.setattr("trl.chat_template_utils.parse_response", lambda _, ids, prefix: {"content": len(ids)})

    def reward(completions, completion_ids):
        seen.append([reply["content"] for [reply] in completions] == list(map(len, completion_ids)))
        return [float(len(ids)) for ids in completion_ids]

    chats = [{"prompt": [{"role": "user", "content": "w5"}]}] * 2
    trained({"max_steps": 1}, reward_funcs=reward, train_dataset=chats, processing_class=tokenizer)

    assert seen == [True]


def test_an_adapter_trains_over_quantised_weights():
    lora = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")

    trainer = trained({"beta": 0.1}, peft_config=lora, quantization_config=BitsAndBytesConfig(load_in_4bit=True))

    assert trainer.model.is_loaded_in_4bit and tiny.logged(trainer, "kl")[0] == 0 < tiny.logged(trainer, "kl")[-1]


def test_a_loaded_reward_model_of_another_family_reads_with_its_own_tokenizer():
    own, record = tiny.tokenizer(), tiny.Rollouts()
    own.backend_tokenizer.model = WordLevel({word: 23 - at for word, at in own.get_vocab().items()}, unk_token="w2")
    for part in (tiny.scorer(pad_token_id=22, eos_token_id=23), own):
        part.save_pretrained("other")

    for reward in ("other", AutoModelForSequenceClassification.from_pretrained("other")):
        trained({"max_steps": 1}, reward_funcs=reward, callbacks=[record])

    assert_close(record.seen[0].scores, record.seen[1].scores)


def test_a_reward_model_and_a_card():
    scorer = tiny.scorer()
    record = tiny.Rollouts()

    trainer = trained({"max_steps": 1}, "RLOO", reward_funcs=scorer, callbacks=[record])
    trainer.create_model_card()

    prompt, completion = record.seen[0].sequences.prompts[0], record.seen[0].sequences.completions[0]
    assert record.seen[0].scores[0].item() == pytest.approx(scorer(torch.tensor([prompt + completion])).logits.item())
    assert "trained with RLOO" in Path("out/README.md").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_vllm_gets_the_filters_and_each_steps_weights(name, monkeypatch):
    with serving(tiny.policy(seed=9), monkeypatch) as server:
        settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, "max_steps": 2}
        settings |= {"top_k": 9} if name == "RLOO" else {}

        trainer = trained(settings, name, scripted=False)

    assert server.syncs == 2 and server.requests[0]["top_k"] == settings.get("top_k", 0)
    assert max(tiny.logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4


def test_data_seed_alone_decides_the_order_of_prompts():
    record = tiny.Rollouts()

    for seed, data_seed in ((1, 7), (2, 7), (1, 8)):
        trained({"max_steps": 1, "seed": seed, "data_seed": data_seed}, callbacks=[record])

    first, second, third = (rollout.sequences.prompts for rollout in record.seen)
    assert first == second != third


def test_an_evaluation_has_its_own_number_of_completions():
    sizes = []

    def counting(completions):
        sizes.append(len(completions))
        return [0.0] * len(completions)

    build(trl_tldr, "GRPO", {"num_generations_eval": 2}, reward_funcs=counting).evaluate(prompts(3))

    assert sizes == [6]


def test_fewer_completions_can_be_printed_and_tracked(monkeypatch, capsys):
    tracked = []
    monkeypatch.setattr(
        "trl_tldr.trainers.front_end.completions.track_completions", lambda table, *_: tracked.append(len(table))
    )

    def marking(completions, log_extra):
        log_extra("mark", ["@"] * len(completions))
        return [float(number) for number in range(len(completions))]

    printed = []
    for fewer in ({}, {"log_unique_prompts": True, "num_completions_to_print": 3}):
        trained({"log_completions": True, "max_steps": 1} | fewer, reward_funcs=marking)
        printed.append(capsys.readouterr().out.count("@"))

    assert (printed, tracked) == ([8, 3], [8, 2])


@pytest.mark.parametrize("limit", ["max_tokens_per_pass", "max_cache_tokens"])
def test_a_limit_on_tokens_makes_more_passes_and_the_same_weights(limit):
    passes, weights = [], []
    for settings in ({}, {limit: 16}):
        trainer = build(trl_tldr, "GRPO", {"max_steps": 1} | settings, scripted=False)
        sizes = tiny.count_embedded_tokens(trainer.model)
        trainer.train()
        passes.append(len(sizes))
        weights.append(tiny.weights(trainer.model))

    assert passes[0] < passes[1]
    assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("narrowed", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"repetition_penalty": 50.0}])
def test_ppo_samples_under_each_filter_too(narrowed, rollouts):
    for settings in ({}, narrowed):
        tiny.trained("ppo", settings={"max_steps": 1, "num_ppo_epochs": 1} | settings)

    assert rollouts[0].sequences.completions != rollouts[1].sequences.completions
