"""PPO's own fields, and its life as a `Trainer`."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    DataCollatorWithPadding,
    TrainerCallback,
)

from trl_tldr import Backbone
from trl_tldr.errors import UserError
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.objectives.advantages import value_mask
from trl_tldr.trainers.ppo.models import response_values


def ppo(settings=None, **arguments):
    return tiny.trained("ppo", settings={"max_steps": 1, "learning_rate": 1e-2} | (settings or {}), **arguments)


def constant_scorer(value):
    model = tiny.scorer()
    with torch.no_grad():
        model.gpt_neox.final_layer_norm.weight.zero_()
        model.gpt_neox.final_layer_norm.bias.fill_(1.0)
        model.score.weight.fill_(value / 16)
    return model


class CopyingReward(torch.nn.Module):
    """Pays 1 for each response token that repeats the prompt's last."""

    base_model_prefix = "body"

    class Body(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.anchor = torch.nn.Parameter(torch.zeros(1))

        def forward(self, input_ids, **_):
            repeats = (input_ids == input_ids[:, 1:2]) & (torch.arange(input_ids.shape[1], device=input_ids.device) > 1)
            return type("Output", (), {"last_hidden_state": repeats.cumsum(1)[..., None].float()})

    def __init__(self):
        super().__init__()
        self.body, self.score = self.Body(), torch.nn.Identity()


@pytest.mark.long
@pytest.mark.parametrize(
    ("paper", "lora"), [(True, False), *(pytest.param(both, both, marks=pytest.mark.slow) for both in (False, True))]
)
def test_ppo_finds_the_best_policy(paper, lora):
    prompts = [(2, 5), (2, 9)]  # the best answers are 5, 5 and 9, 9
    settings = {"response_length": 2, "max_steps": 50, "per_device_train_batch_size": 64, "learning_rate": 4e-3}
    settings |= {"temperature": 1.0, "kl_coef": 0.02, "value_init": "policy", "gradient_checkpointing": False}
    settings |= {"global_batch_size": 64, "missing_eos_score": None, "num_generations": 8} if paper else {}
    model, roles = tiny.policy(initializer_range=0.05, hidden_size=32), {"reward_model": CopyingReward()}
    if lora:
        model.get_output_embeddings().weight.data *= 5  # it stays frozen, and bounds how sure the policy can get
        model.save_pretrained("base")
        backbone, settings["value_init"] = Backbone("base"), None
        model, roles["value_model"] = backbone.policy(), backbone.reward_model()

    trainer = ppo(settings, model=model, dataset=[{"input_ids": p} for p in prompts], paper=paper, **roles)

    assert tiny.logged(trainer, "objective/scores")[0] < 0.3
    responses = tiny.sample(model, prompts * 100, draw_noise(200, 2, [0]), 1.0, [], 200)
    assert sum(response == (prompt[1],) * 2 for prompt, response in zip(prompts * 100, responses, strict=True)) >= 190


@pytest.mark.long
def test_ppo_settles_at_the_kl_regularised_optimum():
    """With one token and a reward of 1 for token 5, the best policy is π_ref · exp(reward / β), normalised."""
    model, prompt = tiny.policy(initializer_range=0.05), torch.tensor([[2, 5]])
    best = (model(prompt).logits[0, -1].cpu() + (torch.arange(tiny.VOCABULARY) == 5) / 0.3).softmax(0)
    settings = {"response_length": 1, "max_steps": 60, "per_device_train_batch_size": 256, "learning_rate": 5e-3}
    settings |= {"temperature": 1.0, "kl_coef": 0.3, "value_init": "policy", "num_ppo_epochs": 1}
    settings |= {"local_rollout_forward_batch_size": 256, "gradient_checkpointing": False}

    ppo(settings, model=model, reward_model=CopyingReward(), dataset=[{"input_ids": [2, 5]}])

    assert 0.4 < best[5] < 0.7
    assert (model(prompt).logits[0, -1].cpu().softmax(0) - best).abs().sum() / 2 < 0.06


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [3, 3, 3]),
        ({"missing_eos_penalty": 1.0}, [3, 2, 2]),
        ({"missing_eos_score": -1.0}, [3, -1, -1]),
        ({"missing_eos_penalty": 1.0, "stop_token_id": 7}, [3, 3, 2]),
    ],
)
def test_missing_eos(settings, expected, rollouts, answer_with):
    answer_with([4, tiny.EOS], [4, 7], [4] * 6)

    ppo(settings | {"per_device_train_batch_size": 3}, reward_model=constant_scorer(3.0))

    assert rollouts[0].scores.tolist() == pytest.approx(expected)


def test_one_rollout_worked_by_hand(rollouts, answer_with):
    """A score of 3, values of 1 and no KL: the slot after EOS has δ = 3 − 1, which λ = 0.5 halves at each step back."""
    answer_with([4, 5, tiny.EOS])
    settings = {"per_device_train_batch_size": 1, "lam": 0.5, "whiten_advantages": False}

    ppo(settings, reward_model=constant_scorer(3.0), value_model=constant_scorer(1.0))

    advantages, returns = rollouts[0].advantages, rollouts[0].returns
    assert_close(advantages, torch.tensor([[0.25, 0.5, 1.0, 0, 0, 0]]))
    assert_close(returns, torch.tensor([[1.25, 1.5, 2.0, 3.0, 0, 0]]))


@pytest.mark.parametrize(("variance", "correction"), [("sample", 1), ("population", 0)])
def test_advantages_are_whitened(variance, correction, rollouts):
    ppo({"whitening_variance": variance, "stop_token": "eos"})

    rollout, advantages = rollouts[0], rollouts[0].advantages
    kept = advantages[rollout.mask]
    assert (kept.mean().item(), kept.var(correction=correction).item()) == pytest.approx((0, 1), abs=1e-5)


def test_loss_average_over_the_minibatch_does_not_depend_on_the_micro_batch(answer_with):
    answer_with(*([4] * length + [tiny.EOS] for length in (0, 5, 1, 4, 2, 2, 3, 0)))

    def gradient(average, micro_batch):
        recorder = tiny.Gradients()
        settings = {"loss_average": average, "per_device_train_batch_size": micro_batch, "global_batch_size": 8}
        ppo(settings | {"num_ppo_epochs": 1}, callbacks=[recorder])
        return recorder.steps[0]

    whole = gradient("micro_batch", 8)

    assert tiny.distance(gradient("minibatch", 1), whole) < 1e-5
    assert tiny.distance(gradient("micro_batch", 1), whole) > 1e-2


@pytest.mark.parametrize("stop", [{}, {"stop_token": "eos"}, {"stop_token_id": 7}])
def test_responses_end_at_the_stop_token_or_the_length(stop, rollouts):
    ppo(stop | {"response_length": 9, "per_device_train_batch_size": 64, "temperature": 5.0, "num_ppo_epochs": 1})

    responses, token = rollouts[0].sequences.completions, stop.get("stop_token_id", tiny.EOS)
    assert max(map(len, responses)) == 9
    assert any(token in response[:-1] for response in responses) == (not stop)
    assert any(len(response) < 9 and response[-1] == token for response in responses) == bool(stop)


def test_prompts_are_reshuffled_on_each_pass_and_none_is_left_out(rollouts):
    dataset = [{"input_ids": [2, 3 + row]} for row in range(6)]

    ppo({"max_steps": -1, "total_episodes": 17, "per_device_train_batch_size": 9}, dataset=dataset)

    order = [prompt[1] for rollout in rollouts for prompt in rollout.sequences.prompts]
    passes = [order[start : start + 6] for start in (0, 6, 12)]
    assert len(order) == 18 and all(sorted(one) == list(range(3, 9)) for one in passes)
    assert len(set(map(tuple, passes))) == 3


def test_num_generations_gives_the_update_of_repeated_prompts_for_fewer_tokens(monkeypatch):
    prompts = [{"input_ids": list(range(2 + row, 22))} for row in range(2)]

    def run(dataset, **settings):
        model, settings = tiny.policy(), settings | {"train_sampling_strategy": "sequential", "adam_epsilon": 1e-3}
        sizes = tiny.count_embedded_tokens(model)
        trainer = ppo(
            settings | {"per_device_train_batch_size": 1, "global_batch_size": 8}, model=model, dataset=dataset
        )
        return tiny.weights(trainer.model), sizes

    grouped, sizes = run(prompts, num_generations=4)
    capped, capped_sizes = run(prompts, num_generations=4, max_tokens_per_pass=40)
    monkeypatch.setenv("TRL_TLDR_PACK", "0")
    repeated, repeated_sizes = run([row for row in prompts for _ in range(4)])

    assert_close([grouped, capped], [repeated, repeated], atol=2e-5, rtol=0)
    assert sum(sizes) < 0.6 * sum(repeated_sizes)
    assert max(capped_sizes) <= 40 < max(sizes)


def test_rollout_chunk_bounds_sampling_and_scoring(monkeypatch):
    monkeypatch.setenv("TRL_TLDR_PACK", "0")  # so that a row is an episode
    model, reward_model, rows = tiny.policy(), tiny.scorer(), []
    for watched in (model, reward_model):
        watched.get_input_embeddings().register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))

    ppo(
        {"local_rollout_forward_batch_size": 3, "per_device_train_batch_size": 1, "global_batch_size": 8},
        model=model,
        reward_model=reward_model,
    )

    assert max(rows) == 3


def test_a_training_pass_holds_at_most_a_micro_batch_of_like_lengths(monkeypatch):
    monkeypatch.setenv("TRL_TLDR_PACK", "0")
    critic, dataset = tiny.scorer(), [{"input_ids": [2 + row] * length} for row, length in enumerate([3, 40] * 4)]
    sizes = tiny.count_embedded_tokens(critic)

    ppo({"per_device_train_batch_size": 4, "global_batch_size": 8}, value_model=critic, dataset=dataset)

    assert sizes == [4 * (40 + 6), 4 * (3 + 6)] * 4


@pytest.mark.parametrize(("settings", "passes"), [({}, 4), ({"disable_dropout": False}, 5)])
def test_values_come_from_the_first_training_pass_where_they_are_the_same(settings, passes, rollouts):
    critic = tiny.scorer(seed=7)
    sizes = tiny.count_embedded_tokens(critic)

    ppo(settings | {"stop_token": "eos"}, value_model=critic)

    rollout = rollouts[0]
    expected = response_values(tiny.scorer(seed=7), rollout.sequences, 6) * value_mask(rollout.mask)
    assert_close(rollout.values, expected)
    assert len(sizes) == passes


def test_training_passes_take_no_tensor_that_ddp_would_move():
    trainer, calls = tiny.trainer("ppo", settings={"max_steps": 1, "num_ppo_epochs": 1, "learning_rate": 0.0}), []
    with trainer.model.register_forward_hook(lambda _, inputs, outputs: calls.append((inputs, outputs))):
        trainer.train()

    assert [arguments[0] for arguments, _ in calls] == ["critic", "policy"]
    assert not any(isinstance(argument, torch.Tensor) for arguments, _ in calls for argument in arguments)


def test_a_routers_jitter_does_not_reach_the_values(rollouts):
    def critic():
        return tiny.scorer("mixtral", num_local_experts=3, router_jitter_noise=0.3)

    ppo(value_model=critic())

    assert_close(rollouts[0].values, response_values(critic().eval(), rollouts[0].sequences, 6))


class Events(TrainerCallback):
    def __init__(self):
        self.counts = Counter()

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda *args, **kwargs: self.counts.update([name])
        return super().__getattribute__(name)


def test_minibatches_take_optimizer_steps_and_a_step_is_a_rollout():
    events = Events()
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_mini_batches": 2}
    settings |= {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 2}

    trainer = ppo(
        settings | {"save_strategy": "steps", "save_steps": 3}, callbacks=[events], eval_dataset=tiny.prompts(3)
    )

    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {4 * 8}
    expected = {"on_optimizer_step": 32, "on_step_begin": 4, "on_step_end": 4, "on_evaluate": 2, "on_train_end": 1}
    assert {name: events.counts[name] for name in expected} == expected
    assert tiny.logged(trainer, "episode") == [16, 32]
    assert tiny.logged(trainer, "lr") == pytest.approx([0.0075, 0.0025])
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    assert (trainer.state.episode, trainer.state.epoch) == (32, 4)


def test_derived_sizes():
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "num_mini_batches": 2}

    args = tiny.trainer("ppo", settings=settings | {"total_episodes": 25}).args

    assert (args.world_size, args.micro_batch_size, args.local_batch_size, args.batch_size) == (1, 3, 12, 12)
    assert (args.local_mini_batch_size, args.mini_batch_size, args.num_total_batches) == (6, 6, 3)


def test_an_epoch_is_a_pass_over_the_prompts():
    settings = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 4, "save_strategy": "epoch"}

    trainer = ppo(settings)

    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]
    assert (trainer.args.num_total_batches, trainer.args.max_steps) == (4, -1)


def test_an_epoch_shows_every_prompt_however_many_responses_each_gets(rollouts):
    trainer = ppo({"max_steps": -1, "num_train_epochs": 1, "num_generations": 4, "num_ppo_epochs": 1})

    assert len({prompt for rollout in rollouts for prompt in rollout.sequences.prompts}) == 8
    assert (trainer.state.episode, trainer.state.epoch) == (32, 1)


def test_fp16_models_train_as_their_fp32_values_do():
    def run(convert):
        models = {"model": tiny.policy(), "ref_model": tiny.policy(), "value_model": tiny.scorer()}
        return tiny.weights(ppo(**{name: convert(model.half()) for name, model in models.items()}).model)

    assert_close(run(lambda model: model), run(lambda model: model.float()), atol=0, rtol=0)


def test_own_optimizer_trains_both_models():
    model, critic = tiny.policy(), tiny.scorer()
    optimizer = torch.optim.Adam([*model.parameters(), *critic.parameters()], lr=0.05)

    trainer = ppo({"num_ppo_epochs": 1}, model=model, value_model=critic, optimizers=(optimizer, None))

    assert moved(trainer) == pytest.approx((0.05, 0.05), rel=1e-3)


def test_lasting_negative_kl_warns(answer_with, caplog):
    reference = tiny.policy(seed=5)
    liked_by_the_reference = tiny.sample(reference, [(2, 3)], torch.zeros(1, 3), 0.0, [], 1)
    answer_with(*liked_by_the_reference)
    settings = {"max_steps": 10, "learning_rate": 0.0, "per_device_train_batch_size": 1, "num_ppo_epochs": 1}

    ppo(settings, ref_model=reference, dataset=[{"input_ids": [2, 3]}])

    assert caplog.text.count("KL has been negative") == 1


def test_max_grad_norm_clips_every_optimizer_step():
    def norms(**settings):
        recorder = tiny.Gradients()
        ppo(settings, callbacks=[recorder])
        return [torch.cat([gradient.flatten() for gradient in step.values()]).norm().item() for step in recorder.steps]

    assert norms(max_grad_norm=0.01) == pytest.approx([0.01] * 4, rel=1e-3)
    assert min(norms()) > 0.02


def test_gradient_checkpointing_recomputes_both_models_and_changes_no_weight():
    def run(checkpointing):
        trainer, calls = (
            tiny.trainer("ppo", settings={"gradient_checkpointing": checkpointing, "max_steps": 1}),
            Counter(),
        )
        for role in ("policy_model", "value_model"):
            layer = getattr(trainer, role).gpt_neox.layers[0].input_layernorm
            layer.register_forward_hook(lambda *_, role=role: calls.update([role]))
        trainer.train()
        return tiny.weights(trainer.model), calls

    (plain, plain_calls), (checkpointed, calls) = run(False), run(True)

    assert tiny.distance(plain, checkpointed) == 0
    assert calls - plain_calls == {"policy_model": 4, "value_model": 4}


def moved(trainer):
    policy, critic = tiny.weights(trainer.policy_model), tiny.weights(trainer.value_model)
    return tiny.distance(policy, tiny.weights(tiny.policy())), tiny.distance(critic, tiny.weights(tiny.scorer()))


def test_critic_has_its_own_learning_rate():
    """Adam's first step moves a weight by the learning rate."""
    assert moved(ppo({"num_ppo_epochs": 1})) == pytest.approx((1e-2, 1e-2), rel=1e-3)
    assert moved(ppo({"num_ppo_epochs": 1, "critic_learning_rate": 0.05})) == pytest.approx((1e-2, 0.05), rel=1e-3)


def test_only_the_critic_trains_during_its_warm_up():
    policy, critic = moved(ppo({"critic_warmup_steps": 2, "max_steps": 2, "weight_decay": 0.1}))

    assert policy == 0 < critic
    assert moved(ppo({"critic_warmup_steps": 2, "max_steps": 3}))[0] > 0


@pytest.mark.parametrize("given", [None, "another", "the reward model"])
def test_critic_starts_as_the_centred_reward_model_and_leaves_it_alone(given, rollouts, answer_with):
    answer_with([4, 5, tiny.EOS])
    reward_model = tiny.scorer(score_offset=2.0)
    value_model = {"another": tiny.scorer(seed=9), "the reward model": reward_model}.get(given)

    ppo({"value_init": "reward", "per_device_train_batch_size": 1}, reward_model=reward_model, value_model=value_model)

    rollout = rollouts[0]
    plain = tiny.scorer()(torch.tensor([[*rollout.sequences.prompts[0], 4, 5, tiny.EOS]])).logits.item()
    assert (rollout.scores.item(), rollout.values[0, 3].item()) == pytest.approx((plain - 2, plain - 2), abs=1e-5)
    assert tiny.distance(tiny.weights(reward_model), tiny.weights(tiny.scorer())) == 0


def test_critic_can_start_as_the_policy():
    trainer = tiny.trainer("ppo", settings={"value_init": "policy"})

    assert tiny.distance(tiny.weights(trainer.value_model.gpt_neox), tiny.weights(tiny.policy().gpt_neox)) == 0
    assert not trainer.value_model.score.weight.any()


def test_a_foreign_reward_model_is_centred_on_references(rollouts):
    ppo(reward_model=constant_scorer(3.0), reference_dataset=tiny.completions())

    assert rollouts[0].scores.abs().max() < 1e-5 and rollouts[0].values.abs().max() < 1e-5


def test_saved_policy_and_critic_load_in_plain_transformers():
    trainer = ppo({"stop_token_id": 7})
    trainer.save_model()

    policy = AutoModelForCausalLM.from_pretrained("out")
    critic = AutoModelForSequenceClassification.from_pretrained("out/critic")

    assert tiny.distance(tiny.weights(policy), tiny.weights(trainer.policy_model)) == 0
    assert tiny.distance(tiny.weights(critic), tiny.weights(trainer.value_model)) == 0
    assert policy.generation_config.eos_token_id == [tiny.EOS, 7] and policy.config.use_cache


def trained_adapter(model, task="CAUSAL_LM"):
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type=task))


@pytest.mark.parametrize("start", ["plain", "peft_config", "trained adapter", "straight from SFT"])
def test_reference_is_the_policy_as_it_started(start):
    arguments = {
        "plain": dict,
        "peft_config": lambda: {"peft_config": LoraConfig(r=2, task_type="CAUSAL_LM")},
        "trained adapter": lambda: {"model": trained_adapter(tiny.policy())},
        "straight from SFT": lambda: {"model": tiny.trained("sft").model},
    }[start]()

    first, *_, last = tiny.logged(ppo({"max_steps": 3, "kl_estimator": "k3"}, **arguments), "objective/kl")

    assert first == 0 and last > 1e-3


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_an_adapter_trains_on_quantised_weights_that_the_reference_shares(bits):
    pytest.importorskip("bitsandbytes")
    tiny.policy(hidden_size=64, intermediate_size=64).save_pretrained("base")
    model = AutoModelForCausalLM.from_pretrained("base", quantization_config=BitsAndBytesConfig(**{bits: True}))

    trainer = ppo({"max_steps": 2, "kl_estimator": "k3"}, model=model, peft_config=LoraConfig(task_type="CAUSAL_LM"))

    first, second = tiny.logged(trainer, "objective/kl")
    assert first == 0 < second
    assert (
        trainer.ref_model.gpt_neox.layers[0].attention.dense.weight is model.gpt_neox.layers[0].attention.dense.weight
    )


def test_named_adapters_are_the_policy_and_the_reference():
    model = trained_adapter(tiny.policy())
    for name in ("learner", "anchor"):
        model.add_adapter(name, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    before, anchor = tiny.weights(model), copy.deepcopy(model)
    anchor.set_adapter("anchor")

    trainer = ppo({"model_adapter_name": "learner", "ref_adapter_name": "anchor"}, model=model)

    changed = [name for name, weight in tiny.weights(model).items() if not torch.equal(weight, before[name])]
    assert changed and all(".learner." in name for name in changed)
    assert_close(trainer.ref_model(torch.tensor([[2, 3]])).logits, anchor(torch.tensor([[2, 3]])).logits)


def test_a_reward_adapter_is_active_and_its_critic_trains_only_a_copy_of_it(rollouts):
    reward_model = trained_adapter(tiny.scorer(), "SEQ_CLS")
    before = tiny.weights(reward_model)

    trainer = ppo({"temperature": 0.0}, reward_model=reward_model)

    sequences = rollouts[0].sequences
    assert sequences.completions[0][-1] != tiny.PAD
    expected = reward_model(torch.tensor([sequences.prompts[0] + sequences.completions[0]])).logits.item()
    assert rollouts[0].scores[0].item() == pytest.approx(expected, abs=1e-5)
    assert (
        tiny.distance(tiny.weights(reward_model), before)
        == 0
        < tiny.distance(tiny.weights(trainer.value_model), before)
    )


@pytest.mark.parametrize("form", ["left", "right", "with EOS", "with a mask", "collator", "extra columns"])
def test_padded_prompts_give_the_result_of_bare_ones(form):
    rows, pad = [row["input_ids"] for row in tiny.prompts()], [tiny.PAD] * 2
    dataset = {
        "left": [{"input_ids": pad + row} for row in rows],
        "right": [{"input_ids": row + pad} for row in rows],
        "with EOS": [{"input_ids": [tiny.EOS] * 2 + row} for row in rows],
        "with a mask": [{"input_ids": [9, *row], "attention_mask": [0] + [1] * len(row)} for row in rows],
        "collator": [{"input_ids": row} for row in rows],
        "extra columns": [{"prompt_ids": row, "prompt": "text"} for row in rows],
    }[form]
    collator = DataCollatorWithPadding(tiny.tokenizer()) if form == "collator" else None

    tokenizer = tiny.tokenizer("<eos>" if form == "with EOS" else "<pad>")

    trainer = ppo(dataset=Dataset.from_list(dataset), data_collator=collator, processing_class=tokenizer)

    assert tiny.distance(tiny.weights(trainer.model), tiny.weights(ppo().model)) == 0


def test_first_ratio_is_exactly_one_in_bf16():
    settings = {"bf16": True, "num_ppo_epochs": 1, "per_device_train_batch_size": 1, "global_batch_size": 8}

    logs = ppo(settings | {"cliprange": 1e-6}).state.log_history[0]

    assert (logs["policy/approxkl_avg"], logs["policy/clipfrac_avg"]) == (0, 0)
    assert abs(logs["objective/kl"]) < 0.05  # the sampler's log-probabilities round otherwise than the reference's


def test_evaluate_scores_every_prompt_and_does_not_disturb_training():
    evaluated = {"eval_strategy": "steps", "eval_steps": 1, "num_sample_generations": 2, "max_steps": 2}
    trainer = ppo(evaluated, eval_dataset=tiny.prompts(3))
    metrics = tiny.trainer("ppo", reward_model=constant_scorer(3.0)).evaluate({"few": tiny.prompts(3)})

    assert tiny.distance(tiny.weights(trainer.model), tiny.weights(ppo({"max_steps": 2}).model)) == 0
    assert len(trainer._evaluation_batch(tiny.prompts(3), 8, 1.0).scores) == 3
    assert metrics["eval_few_objective/scores"] == pytest.approx(3) == -metrics["eval_few_loss"]


@pytest.mark.parametrize("tables", [0, 2])
def test_sample_tables(tables, capsys):
    ppo({"num_sample_generations": tables, "max_steps": 4}, eval_dataset=[{"input_ids": [22, 23]}])

    printed = capsys.readouterr().out
    assert printed.count("model response") == printed.count("│ w22 w23 │") == tables


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"stop_token": "eos", "stop_token_id": 0}, dict, "Both `stop_token` and `stop_token_id`"),
        ({"stop_token": "newline"}, dict, "`stop_token` is 'newline'"),
        ({"kl_estimator": "k2"}, dict, "`kl_estimator` is 'k2'"),
        ({"missing_eos_penalty": 1.0, "missing_eos_score": -1.0}, dict, "Set only one"),
        ({"num_mini_batches": 3}, dict, "multiple of `num_mini_batches`"),
        ({"num_generations": 3}, dict, "multiple of `num_generations`"),
        ({"lam": 1.5}, dict, "from 0 to 1"),
        ({"neftune_noise_alpha": 5}, dict, "does not support `neftune_noise_alpha`"),
        ({"ref_adapter_name": "sft"}, dict, "no adapter of that name"),
        ({}, lambda: dict.fromkeys(["model", "ref_model"], tiny.policy()), "is the policy itself"),
        ({}, lambda: {"model": trained_adapter(tiny.policy()), "peft_config": LoraConfig()}, "already has an adapter"),
        ({}, lambda: {"model": tiny.policy().requires_grad_(False)}, "no trainable weights"),
        ({}, lambda: {"reward_model": tiny.policy()}, "must be a decoder with a `score` head"),
        ({}, lambda: {"reward_model": tiny.scorer(num_labels=2)}, "has the labels LABEL_0, LABEL_1"),
        ({}, lambda: {"reward_model": tiny.scorer(vocab_size=10)}, "knows 10 tokens"),
        ({"value_init": "reward"}, lambda: {"value_model": tiny.scorer("llama")}, "another shape"),
        ({}, lambda: {"dataset": [{"question": "w2"}]}, "columns are question"),
        ({}, lambda: {"dataset": tiny.prompts().to_iterable_dataset()}, "Set `total_episodes`"),
        ({"stop_token_id": 999}, dict, "the tokenizer has 24 ids"),
        ({}, lambda: {"optimizers": (torch.optim.SGD(tiny.policy().parameters()), None)}, "does not hold"),
        ({}, lambda: {"dataset": []}, "has no rows"),
    ],
)
def test_mistakes_are_refused_at_construction(settings, arguments, message):
    with pytest.raises(UserError, match=message):
        tiny.trainer("ppo", settings=settings, **arguments())
