"""Fields and repairs that all trainers have."""

import dataclasses
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig
from tiny import assert_close
from transformers import HfArgumentParser, TrainerCallback

from trl_tldr import DPOConfig, PPOConfig, RewardConfig, SFTConfig
from trl_tldr.errors import UserError
from trl_tldr.trainers.checkpoints import newest_checkpoint

every_stage = pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "dpo"])
every_config = pytest.mark.parametrize("config_class", [SFTConfig, RewardConfig, PPOConfig, DPOConfig])


def model_for(stage, architecture="gpt_neox", **settings):
    return (tiny.scorer if stage == "reward" else tiny.policy)(architecture, **settings)


@every_stage
def test_disable_dropout_gives_the_gradients_of_a_model_without_dropout(stage):
    def gradients(rate, disabled):
        recorder, model = tiny.Gradients(), model_for(stage, hidden_dropout=rate, attention_dropout=rate)
        tiny.trained(stage, model, settings={"max_steps": 1, "disable_dropout": disabled}, callbacks=[recorder])
        return recorder.steps[0]

    without = gradients(0.0, disabled=False)

    assert tiny.distance(gradients(0.3, disabled=True), without) < 1e-6
    assert tiny.distance(gradients(0.3, disabled=False), without) > 1e-3


@every_stage
@pytest.mark.parametrize(("dedicated", "rows", "expected"), [(True, 32, 24), (True, 24, 0), (False, 32, 0)])
def test_pad_token_is_added_only_on_request_and_into_a_spare_row(stage, dedicated, rows, expected):
    tokenizer, model = tiny.tokenizer(pad="<eos>"), model_for(stage, vocab_size=rows)

    trainer = tiny.trainer(stage, model, settings={"dedicated_pad_token": dedicated}, processing_class=tokenizer)

    assert trainer.processing_class.pad_token_id == expected
    assert model.get_input_embeddings().num_embeddings == rows


@every_stage
def test_with_the_papers_details_padding_with_eos_changes_nothing(stage):
    settings = {"global_batch_size": 4, "per_device_train_batch_size": 4, "max_steps": 2, "learning_rate": 1e-2}
    first, second = (
        tiny.trained(stage, settings=settings, paper=True, processing_class=tiny.tokenizer(pad))
        for pad in ("<pad>", "<eos>")
    )

    assert_close(tiny.weights(first.model), tiny.weights(second.model), atol=0, rtol=0)


@every_stage
@pytest.mark.parametrize("decay_all", [False, True])
def test_norms_decay_only_with_decay_all_parameters(stage, decay_all):
    model = model_for(stage)
    settings = {"decay_all_parameters": decay_all, "weight_decay": 0.5, "learning_rate": 0.1, "max_steps": 1}
    settings |= {"adam_epsilon": 1e9} | ({"num_ppo_epochs": 1} if stage == "ppo" else {})  # leaves only the decay

    tiny.trained(stage, model, settings=settings)

    assert_close(model.gpt_neox.final_layer_norm.weight, torch.full((16,), 0.95 if decay_all else 1.0))


@every_stage
def test_bf16_runs_the_model_under_autocast_and_keeps_fp32_weights(stage):
    model, seen = model_for(stage), set()
    trainer = tiny.trainer(stage, model, settings={"bf16": True, "max_steps": 1})
    model.gpt_neox.layers[0].mlp.dense_h_to_4h.register_forward_hook(lambda _, __, output: seen.add(output.dtype))

    trainer.train()

    assert seen == {torch.bfloat16} and model.dtype == torch.float32


@every_config
def test_default_and_paper_configs_work_without_a_bf16_gpu(config_class):
    assert not config_class(output_dir="out", use_cpu=True).bf16
    assert config_class(output_dir="out").bf16 == config_class.paper().bf16 == torch.cuda.is_available()


@every_config
@pytest.mark.parametrize(("micro_batch", "expected"), [(4, (4, 3)), (5, (4, 3)), (64, (12, 1))])
def test_global_batch_sets_the_accumulation(config_class, micro_batch, expected):
    config = config_class(**tiny.QUIET, global_batch_size=12, per_device_train_batch_size=micro_batch)

    assert (config.per_device_train_batch_size, config.gradient_accumulation_steps) == expected


@every_config
def test_accumulation_replaces_the_papers_global_batch_but_cannot_contradict_a_stated_one(config_class):
    assert config_class.paper(**tiny.QUIET, gradient_accumulation_steps=3).gradient_accumulation_steps == 3
    with pytest.raises(UserError, match="Set only one"):
        config_class(**tiny.QUIET, global_batch_size=16, gradient_accumulation_steps=3)


@every_config
def test_a_copy_with_another_batch_derives_its_accumulation_anew(config_class):
    config = dataclasses.replace(config_class.paper(**tiny.QUIET), global_batch_size=48, per_device_train_batch_size=8)

    assert config.gradient_accumulation_steps == 6


@every_config
def test_command_line_parser_of_trl_scripts_reads_the_config(config_class):
    (config,) = HfArgumentParser(config_class).parse_args_into_dataclasses(["--global_batch_size", "16"])

    assert config.gradient_accumulation_steps == 2


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == self.step


@pytest.mark.long
@pytest.mark.parametrize(
    ("stage", "settings", "lora"),
    [
        ("sft", {}, False),
        ("reward", {"group_by_prompt": True}, False),
        ("dpo", {"group_by_prompt": True}, False),
        ("ppo", {"num_generations": 2, "num_mini_batches": 2, "critic_learning_rate": 3e-3}, False),
        ("ppo", {}, True),
    ],
)
def test_resumed_run_equals_an_unbroken_one_even_after_a_torn_save(stage, settings, lora):
    def build(folder, **arguments):
        saving = {"output_dir": folder, "save_strategy": "steps", "save_steps": 1, "max_steps": 5}
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
        adapter = {"peft_config": LoraConfig(r=2, task_type="CAUSAL_LM")} if lora else {}
        return tiny.trainer(stage, settings=saving | sizes | settings, **adapter | arguments)

    unbroken = build("unbroken")
    unbroken.train()
    build("broken", callbacks=[StopAt(4)]).train()
    Path("broken/checkpoint-4/trainer_state.json").write_text('{"global_st')

    resumed = build("broken")
    resumed.train(resume_from_checkpoint=True)

    assert_close(tiny.weights(resumed.model), tiny.weights(unbroken.model), atol=0, rtol=0)
    assert tiny.logged(resumed, "loss") == tiny.logged(unbroken, "loss")


@every_stage
def test_resuming_at_the_last_step_trains_no_further(stage):
    settings = {"save_strategy": "steps", "max_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    first, second = tiny.trained(stage, settings=settings), tiny.trainer(stage, settings=settings)

    assert second.train(resume_from_checkpoint=True).global_step == 1
    assert tiny.distance(tiny.weights(first.model), tiny.weights(second.model)) == 0


@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_best_checkpoint_is_restored_with_its_head(stage):
    settings = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1, "max_steps": 3}
    settings |= {"load_best_model_at_end": True, "learning_rate": 1e-2, "metric_for_best_model": "loss"}
    model, dataset = tiny.policy(), tiny.completions() if stage == "sft" else tiny.prompts()

    trainer = tiny.trained(stage, model, settings=settings | {"greater_is_better": True}, eval_dataset=dataset)

    best = trainer.state.best_model_checkpoint
    assert not best.endswith("-3")
    assert tiny.distance(tiny.weights(model), tiny.weights(type(model).from_pretrained(best))) == 0


@every_stage
def test_a_nan_loss_stops_training_before_the_update(stage):
    model = model_for(stage)

    class Poison(TrainerCallback):
        def on_save(self, *args, **kwargs):
            model.gpt_neox.final_layer_norm.bias.data.fill_(torch.nan)

    settings = {"save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    with pytest.raises(FloatingPointError, match="at step 2"):
        tiny.trained(stage, model, settings=settings, callbacks=[Poison()])
    assert newest_checkpoint("out").name == "checkpoint-1"


@every_stage
def test_hub_token_reaches_no_file(stage):
    trainer = tiny.trained(stage, settings={"hub_token": "hf_not_a_real_one", "save_strategy": "steps", "max_steps": 1})
    trainer.save_model()

    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert any(file.name == "training_args.bin" for file in files)
    assert not [file for file in files if b"hf_not_a_real_one" in file.read_bytes()]
    assert trainer.args.hub_token == "hf_not_a_real_one"


def rows_of_lengths(stage):
    """With EOS, whole rows of 4, 7 and 10 tokens. The last one's prompt alone has 8."""
    rows = [(" w2 w3", " w4"), (" w2 w3", " w4" * 4), (" w2" * 8, " w4")]
    sides = ["completion"] if stage == "sft" else ["chosen", "rejected"]
    return Dataset.from_list([{"prompt": prompt} | dict.fromkeys(sides, rest) for prompt, rest in rows])


@pytest.mark.parametrize(
    ("stage", "report"),
    [("sft", "drops 1 and shortens 1"), ("reward", "drops 2 and shortens 0"), ("dpo", "drops 1 and shortens 1")],
)
def test_rows_past_max_length_are_counted_and_none_left_is_an_error(stage, report, caplog):
    tiny.trainer(stage, dataset=rows_of_lengths(stage), settings={"max_length": 6})

    assert f"Of 3 train rows, `max_length` {report}" in caplog.text
    with pytest.raises(UserError, match="None of the 3 train rows"):
        tiny.trainer(stage, dataset=rows_of_lengths(stage), settings={"max_length": 2})


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo"])
def test_token_columns_train_as_their_texts_do(stage):
    texts, encode = tiny.completions() if stage == "sft" else tiny.pairs(), tiny.tokenizer().encode
    ids = [{f"{k}_ids": encode(v) + [tiny.EOS] * (k != "prompt") for k, v in row.items()} for row in texts]

    first, second = (
        tiny.trained(stage, dataset=rows, settings={"max_steps": 1}) for rows in (texts, Dataset.from_list(ids))
    )

    assert tiny.distance(tiny.weights(first.model), tiny.weights(second.model)) == 0
