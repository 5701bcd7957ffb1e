"""Faults of TRL 1.12's PPO, and situations its users reported, that no other file shows. #N is a thread in TRL."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from ppo_helpers import ppo, same_weights
from tiny_runs import save_base_model
from transformers import TrainerCallback

from trl_tldr import DataConfig, load_comparisons, load_policy, load_reward_model
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError
from trl_tldr.models.weights.loading import load_tokenizer


def test_a_callback_can_stop_training():
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    assert ppo({"max_steps": 4}, callbacks=[Stop()]).state.global_step == 1


def test_minibatch_order_does_not_come_from_numpys_global_generator():
    class Disturb(TrainerCallback):
        def on_step_begin(self, *_, **__):
            np.random.seed(99)
            torch.manual_seed(99)

    settings = {"num_mini_batches": 4, "num_ppo_epochs": 2}

    assert same_weights(ppo(settings), ppo(settings, callbacks=[Disturb()]))


def test_minibatches_do_not_shrink_the_metrics():
    def log(count):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_mini_batches": count}
        return ppo(sizes | {"learning_rate": 0.0, "stop_token": None}).state.log_history[0]

    whole, halves = log(1), log(2)

    assert halves["val/ratio"] == pytest.approx(1)
    for name in ("policy/entropy_avg", "loss/value_avg"):
        assert halves[name] == pytest.approx(whole[name], rel=1e-4)


def test_the_progress_bar_completes_with_minibatches_5645(capsys):
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_mini_batches": 2}

    ppo(sizes | {"max_steps": -1, "total_episodes": 24, "disable_tqdm": False})

    assert "3/3" in capsys.readouterr().err


def test_a_checkpoints_own_sampling_settings_change_nothing_and_kl_starts_at_zero_235():
    model = tiny.policy()
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0)

    trainer = ppo(model=model)

    assert same_weights(trainer, ppo()) and tiny.logged(trainer, "objective/kl") == pytest.approx([0], abs=1e-5)


def test_entropy_is_not_negative_with_short_responses_in_a_long_window_2022(answer_with):
    answer_with(*[[tiny.EOS], [4, tiny.EOS]] * 4)

    log = ppo({"response_length": 200}).state.log_history[0]

    assert log["objective/entropy"] > 0 and 0 < log["policy/entropy_avg"] <= np.log(tiny.VOCABULARY)


def test_padding_with_eos_gives_the_result_of_a_pad_of_its_own_1623(answer_with):
    answer_with(*[[4, 5, tiny.EOS], [tiny.EOS]] * 4)

    assert same_weights(ppo(processing_class=tiny.tokenizer("<eos>")), ppo())


@pytest.mark.parametrize("role", ["model", "ref_model", "reward_model", "value_model"])
def test_a_value_head_wrapper_is_refused_with_the_remedy_3528(role):
    wrapper = torch.nn.ModuleDict({"pretrained_model": tiny.policy(), "v_head": torch.nn.Linear(16, 1)})

    with pytest.raises(UserError, match="pretrained_model"):
        tiny.trainer("ppo", **{role: wrapper})


def test_ppo_gives_the_score_that_the_reward_trainer_gave_the_joined_text_1702(rollouts, answer_with):
    save_base_model("base")  # its tokenizer is byte-level, so a leading space changes the first token
    tokenizer, scorer = load_tokenizer("base"), load_reward_model("base", new_head=True)
    write_rows(Path("pairs.jsonl"), [{"prompt": "My cat sings. TL;DR:", "chosen": "my cat", "rejected": "no"}])
    pairs = load_comparisons(DataConfig(comparisons="pairs.jsonl", validation_fraction=0), tokenizer, "train")[0]
    trainer = tiny.trainer("reward", scorer, pairs, processing_class=tokenizer)
    answer_with(tokenizer.encode(" my cat<eos>"))

    roles = {"model": load_policy("base"), "reward_model": scorer, "processing_class": tokenizer}
    ppo({"per_device_train_batch_size": 1}, dataset=[{"prompt": pairs[0]["prompt"]}], **roles)

    joined, sampled = tokenizer.encode("My cat sings. TL;DR: my cat<eos>"), rollouts[0].sequences
    assert joined != tokenizer.encode("My cat sings. TL;DR:my cat<eos>")
    assert trainer.train_dataset[0]["chosen_ids"] == joined == [*sampled.prompts[0], *sampled.completions[0]]
    assert rollouts[0].scores.item() == pytest.approx(scorer(torch.tensor([joined])).logits.item(), abs=1e-5)
