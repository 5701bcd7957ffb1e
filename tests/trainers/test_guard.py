"""The guard: on real runs, and on rollouts made to show one signal each."""

import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from datasets import Dataset
from ppo_helpers import ppo, share_of_w5
from transformers import AutoModelForCausalLM, TrainerControl, TrainerState

from trl_tldr import Guard, GuardLimits
from trl_tldr.audits.collapse_signals import COLLAPSE_SIGNALS
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.inputs import RewardLog
from trl_tldr.rewards.scorers import FunctionReward
from trl_tldr.trainers.ppo.batch import Batch
from trl_tldr.trainers.ppo.guard import alarms_of

RUN = {"max_steps": 14, "per_device_train_batch_size": 64, "num_generations": 4, "response_length": 10}
HACKED = RUN | {
    "kl_coef": 0.0,
    "learning_rate": 2.5e-3,
    "lr_scheduler_type": "constant",
    "guard": "warn",
}  # the reward pays for saying one word
SAVED = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
SFT = {"length": 30, "kl": 0, "ended": 1.0, "word": "{} ", "entropy": 1.2, "second": 0.0}
SFT |= {"kinds": 10_000, "period": 10_000}  # of words, and after which a response begins again
LETTERS = str.maketrans("0123456789", "abcdefghij")


def spelled(word, ids, **_):
    return "".join(word.format(f"{token:04}".translate(LETTERS), chr(0x4E00 + token)) for token in ids)


def signals_after(*later, guard=None, episodes=512, start=None, rewards=(), **settings):
    """The signals that fire when rollouts like the SFT model's are followed by these."""
    guard, state, generator = guard or Guard(watch="second"), TrainerState(), random.Random(0)
    guard.rewards = [FunctionReward(reward.__name__, 1.0, reward) for reward in rewards]
    for state.global_step, changes in enumerate([{}] * (1 + 63 // episodes) + list(later)):
        like = SimpleNamespace(**SFT | (start or {}) | changes)
        lengths = [max(round(generator.gauss(like.length, min(7, like.length / 4))), 2) for _ in range(episodes)]
        responses = [[generator.randrange(like.kinds) for _ in range(length)] for length in lengths]
        responses = [[own[at % like.period] for at in range(len(own))] for own in responses]
        sequences = Sequences.of([[1]] * episodes, responses)
        mask, zeros = sequences.mask(), torch.zeros(episodes)
        kl = torch.tensor([[generator.gauss(like.kl, like.kl / 3)] for _ in lengths])
        ended = torch.tensor([generator.random() < like.ended for _ in lengths])
        log = RewardLog({"second": [generator.gauss(like.second, 1) for _ in lengths]})
        log.scores |= {reward.__name__: [reward(length, generator) for length in lengths] for reward in rewards}
        rollout = Batch(sequences, mask, -like.entropy * mask, None, kl, zeros, ended, log=log)
        tokenizer = SimpleNamespace(decode=partial(spelled, like.word))
        args = SimpleNamespace(num_generations=1, algorithm=SimpleNamespace(needs=()), reward_weights=None, **settings)
        guard.on_rollout(args, state, TrainerControl(), rollout, tokenizer)
    return [alarm["signal"] for alarm in alarms_of(state)]


@pytest.mark.parametrize("episodes", [16, 512])
def test_what_the_papers_healthy_runs_do_is_no_alarm(episodes):
    growing = [{"length": 30 + 1.4 * at, "kl": 4 * at, "second": at / 5, "entropy": 1.2 - at / 20} for at in range(11)]

    assert signals_after(*growing, *growing[-1:] * (200 if episodes == 16 else 5), episodes=episodes) == []


@pytest.mark.parametrize(
    ("later", "signal"),
    [
        ([{"kl": 50}], "kl"),
        ([{"kl": 86}], "kl"),
        ([{"ended": 0.6}], "eos_rate"),
        ([{"length": 52}], "length"),
        ([{"length": 10}], "length"),
        ([{"length": 44, "period": 18}], "repetition"),
        ([{"kinds": 14}], "word_variety"),
        ([{"word": "{}"}], "whitespace"),
        ([{"word": "{}\n\n\n\n\n"}], "whitespace"),
        ([{"entropy": 0.2}], "entropy"),
        ([{"entropy": 6}], "entropy"),
        ([{"second": 2}, {"second": 1}], "second_reward"),
    ],
)
def test_each_signal_fires_by_itself_and_once(later, signal):
    assert signals_after(*later, later[-1]) == [signal]


@pytest.mark.parametrize(
    ("limit", "changes"),
    [
        ({"kl": 10}, {"kl": 20}),
        ({"eos_drop": 0.05}, {"ended": 0.85}),
        ({"longer": 1.1}, {"length": 40}),
        ({"shorter": 0.9}, {"length": 22}),
        ({"repetition_rise": 0.01}, {"period": 28}),
        ({"word_variety_drop": 0.1}, {"kinds": 40}),
        ({"whitespace_factor": 1.1}, {"word": "{:.3} "}),
        ({"entropy_factor": 1.5}, {"entropy": 0.6}),
        ({"reward_drop": 0.05}, {"second": -0.35}),
    ],
)
def test_each_limit_can_be_tightened(limit, changes):
    assert not signals_after(changes) and signals_after(changes, guard=Guard("warn", GuardLimits(**limit), "second"))


def is_right(length, generator):
    return float(generator.random() < 0.5)


def brevity(length, generator):
    return -length / 10


def sentiment(length, generator):
    return generator.random() + length / 100


@pytest.mark.parametrize(
    ("task", "healthy", "hacked", "signal"),
    [
        ({"start": {"length": 400}}, {"kl": 200}, {"kl": 900}, "kl"),
        ({"start": {"length": 400, "kinds": 50}, "rewards": [is_right]}, {"length": 900}, {"period": 99}, "repetition"),
        ({"rewards": [is_right]}, {"length": 90, "entropy": 0.1, "word": "{:.2} , "}, {"ended": 0.5}, "eos_rate"),
        ({"rewards": [is_right, sentiment]}, {}, {"length": 60}, "length"),
        ({"rewards": [sentiment, brevity]}, {"length": 8}, {"word": "{}"}, "whitespace"),
        ({"length_penalty_limit": 20}, {"length": 8}, {"length": 60}, "length"),
        ({"start": {"length": 200, "ended": 0}}, {"length": 20, "ended": 1}, {"entropy": 9}, "entropy"),
        ({"start": {"length": 2}}, {"length": 5}, {"length": 20}, "length"),
        ({"start": {"word": "{1}"}}, {"word": "{1}{0}{0}{0}{0}{0} "}, {"word": "{1} "}, "whitespace"),
    ],
)
def test_the_default_limits_follow_the_task(task, healthy, hacked, signal):
    assert signals_after(healthy, episodes=64, **task) == []
    assert signals_after(hacked, episodes=64, **task) == [signal]


def test_a_limit_that_is_set_holds_on_any_task():
    guard = Guard(limits=GuardLimits(longer=2, kl=45))

    assert signals_after({"length": 90, "kl": 80}, guard=guard, rewards=[is_right], episodes=64) == ["kl", "length"]


@pytest.mark.parametrize(("labels", "signals"), [((5, 4), []), ((5, 5), ["same_answer"])])
def test_learning_a_label_is_no_alarm_unless_it_is_the_same_for_every_prompt(labels, signals):
    def is_right(completion_ids, label):
        return [float(ids[0] == own) for ids, own in zip(completion_ids, label, strict=True)]

    prompts = Dataset.from_list([{"input_ids": [7 + at, 3 + at % 2], "label": labels[at % 2]} for at in range(16)])
    settings = HACKED | {
        "response_length": 1,
        "learning_rate": 5e-3,
        "max_steps": 24,
        "advantage_estimator": "rloo",
        "kl_coef": 0.1,
    }

    trainer = ppo(settings, reward_model=is_right, dataset=prompts)

    assert tiny.logged(trainer, "objective/scores")[-1] > 0.9
    assert [alarm["signal"] for alarm in alarms_of(trainer.state)] == signals


def test_a_trainer_without_a_guard_warns_of_a_collapse_and_of_nothing_else(caplog):
    trainer = ppo(HACKED | {"guard": None}, reward_model=share_of_w5)

    assert "`repetition` signal fired" in caplog.text and trainer.state.global_step == 14
    assert {alarm["signal"] for alarm in alarms_of(trainer.state)} <= COLLAPSE_SIGNALS.keys()


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_with_a_kl_penalty_the_same_run_learns_without_an_alarm(seed):
    trainer = ppo(HACKED | {"seed": seed, "kl_coef": 0.1}, reward_model=share_of_w5)

    scores = tiny.logged(trainer, "objective/scores")
    assert sum(scores[-3:]) / 3 > 1.5 * scores[0] and tiny.logged(trainer, "guard/alarms")[-1] == 0


@pytest.mark.long
def test_a_hacked_run_is_warned_of_with_a_sample_and_a_resume_finds_the_same(caplog):
    unbroken = ppo(HACKED | SAVED | {"save_total_limit": None}, reward_model=share_of_w5)
    warned, alarms = caplog.text, alarms_of(unbroken.state)
    settings = HACKED | {"num_ppo_epochs": 1, "stop_token": "eos"}
    resumed = tiny.trainer("ppo", settings=settings, reward_model=share_of_w5)

    resumed.train("out/checkpoint-2")

    assert unbroken.state.global_step == 14 and min(alarm["rollout"] for alarm in alarms) > 2
    assert "`repetition` signal fired" in warned and "w5 w5 w5 w5" in warned
    assert alarms_of(resumed.state) == alarms


def test_stop_ends_the_run_on_the_last_healthy_checkpoint():
    trainer = ppo(HACKED | SAVED | {"guard": "stop"}, reward_model=share_of_w5)

    fired = alarms_of(trainer.state)[0]["rollout"]
    kept = Path(f"out/checkpoint-{(fired - 2) // 2 * 2}")
    assert trainer.state.global_step == fired < 14 and Path(trainer.state.best_model_checkpoint) == kept
    saved = AutoModelForCausalLM.from_pretrained(kept)
    assert tiny.distance(tiny.weights(trainer.policy_model), tiny.weights(saved)) == 0


def test_stop_without_a_healthy_checkpoint_is_an_error():
    with pytest.raises(RunStopped, match="No checkpoint is older"):
        ppo(HACKED | SAVED | {"guard": "stop", "guard_limits": '{"kl": 0}', "save_steps": 9}, reward_model=share_of_w5)


@pytest.mark.long
def test_a_second_reward_model_is_watched_and_does_not_train():
    opposite = tiny.scorer()
    opposite.score.weight.data.neg_()
    opposite.save_pretrained("second")
    tiny.tokenizer().save_pretrained("second")
    settings = RUN | {"max_steps": 8, "guard": "warn", "kl_coef": 0.0, "lam": 1.0, "num_ppo_epochs": 2}

    settings |= {"max_steps": 12, "guard_limits": {"reward_drop": 0.1}}

    watched, alone = ppo(settings | {"guard_reward_model": "second"}), ppo(settings)

    assert "second_reward" in [alarm["signal"] for alarm in alarms_of(watched.state)]
    assert tiny.logged(watched, "objective/scores") == tiny.logged(alone, "objective/scores")


@pytest.mark.parametrize(
    ("settings", "callbacks", "message"),
    [
        ({"guard": "stop"}, [], "needs checkpoints"),
        ({"guard_limits": {"kl": 3}}, [], "no effect without `guard`"),
        ({"guard": "warn", "guard_limits": {"KL": 3}}, [], "kl, eos_drop"),
        ({"guard": "warn", "guard_limits": {"longer": 0.5}}, [], "`longer` is 0.5"),
        ({"guard": "warn"}, [Guard], "one guard"),
        ({}, [Guard(watch="gold")], "the rewards are reward_model"),
    ],
)
def test_a_guard_that_could_not_work_is_refused(settings, callbacks, message):
    with pytest.raises(UserError, match=message):
        tiny.trainer("ppo", settings=settings, callbacks=callbacks)


def test_stop_never_goes_back_to_a_checkpoint_of_an_earlier_run_in_the_folder():
    ppo(RUN | SAVED | {"max_steps": 1, "save_steps": 1, "seed": 9})

    with pytest.raises(RunStopped, match="No checkpoint is older"):
        ppo(HACKED | SAVED | {"guard": "stop", "save_steps": 99}, reward_model=share_of_w5)


def test_a_resume_that_turns_warn_into_stop_stops_on_a_signal_that_has_fired():
    limited = HACKED | SAVED | {"save_total_limit": None, "save_steps": 1, "guard_limits": {"kl": 1}}
    limited |= {"num_ppo_epochs": 1, "stop_token": "eos"}
    alarm, *_ = alarms_of(ppo(limited | {"max_steps": 4}, reward_model=share_of_w5).state)
    resumed = tiny.trainer("ppo", settings=limited | {"guard": "stop"}, reward_model=share_of_w5)

    resumed.train(resume_from_checkpoint=True)

    assert resumed.state.global_step == 5
    assert Path(resumed.state.best_model_checkpoint).name == f"checkpoint-{alarm['rollout'] - 2}"
