"""PPO's controls on length and KL, in real training."""

from statistics import fmean, stdev

import pytest
import tiny
from ppo_helpers import ppo, same_weights, share_of_w5, tokens_in

from trl_tldr.errors import UserError

THREE = {"per_device_train_batch_size": 3}
RESPONSES = [[0], [5, 0], [5, 5, 5, 5, 5, 0]]  # lengths with mean 3 and standard deviation √7
LEARNING = {"max_steps": 12, "per_device_train_batch_size": 32, "num_generations": 8, "response_length": 12}


def last(trainer, name):
    return fmean(tiny.logged(trainer, name)[-3:])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"length_penalty_limit": 2}, [1 + 7**0.5 / 2, 2, 6 - 2 * 7**0.5]),
        ({"reward_scaling": True}, [-2 / 7**0.5, -1 / 7**0.5, 3 / 7**0.5]),
        ({"length_penalty_limit": 2, "reward_scaling": True}, [-2 / 7**0.5 + 0.5, -1 / 7**0.5, 3 / 7**0.5 - 2]),
    ],
)
def test_the_update_sees_shaped_scores_and_the_log_keeps_the_raw_ones(settings, expected, rollouts, answer_with):
    answer_with(*RESPONSES)

    log = ppo(THREE | settings, reward_model=tokens_in).state.log_history[0]

    assert rollouts[0].rewards.sum(1).tolist() == pytest.approx(expected)
    assert (log["objective/scores"], log["objective/rlhf_reward"]) == pytest.approx((3, fmean(expected)), abs=1e-6)


def test_scaling_averages_the_last_ten_rollouts(rollouts, answer_with):
    def growing(trainer_state):
        return [(trainer_state.global_step + 1) * score for score in (1, 2, 6)]

    answer_with(*RESPONSES)

    ppo(THREE | {"reward_scaling": True, "max_steps": 11, "kl_coef": 0}, reward_model=growing)

    factor = fmean(range(2, 12))
    assert rollouts[-1].rewards[0].sum().item() == pytest.approx((11 - 3 * factor) / (stdev([1, 2, 6]) * factor))


@pytest.mark.parametrize("settings", [{}, {"loss_average": "minibatch", "whiten_rewards": True}])
def test_an_omitted_response_has_no_part_in_the_update(settings, answer_with):
    def trained(long_response, **more):
        answer_with(*RESPONSES[:2], long_response)
        return ppo(THREE | settings | {"num_ppo_epochs": 2, "optim": "sgd"} | more)

    first, second = (trained(long, omit_longer_than=2) for long in ([7, 7, 0], [9, 8, 7, 6, 5, 4]))

    assert tiny.distance(tiny.weights(first.model), tiny.weights(second.model)) < 1e-6
    assert tiny.distance(tiny.weights(first.model), tiny.weights(trained([7, 7, 0]).model)) > 1e-3
    assert tiny.logged(first, "response/omitted_rate") == pytest.approx([1 / 3])
    assert tiny.logged(first, "response/length") == [2]


def test_a_rollout_that_is_all_omitted_moves_nothing_and_says_so(answer_with, caplog):
    answer_with(*[[5, 5, 0]] * 3)

    trainer = ppo(THREE | {"omit_longer_than": 2})

    assert tiny.distance(tiny.weights(trainer.policy_model), tiny.weights(tiny.policy())) == 0
    assert "teaches nothing" in caplog.text


def test_the_length_penalty_shortens_responses():
    plain, penalised = (ppo(LEARNING | more, reward_model=share_of_w5) for more in ({}, {"length_penalty_limit": 2}))

    assert last(penalised, "response/length") < last(plain, "response/length") - 3


@pytest.mark.long
def test_a_length_only_reward_draws_length_to_its_target():
    short, long = (ppo(LEARNING | {"length_reward_target": n}, reward_model=None) for n in (3, 12))

    assert last(short, "response/length") < 6 < 11 < last(long, "response/length")


@pytest.mark.long
def test_an_adaptive_coefficient_holds_kl_down_or_lets_it_rise():
    settings = LEARNING | {"kl_coef": 0.1, "kl_horizon": 32, "max_steps": 16}

    tight, loose = (ppo(settings | {"kl_target": target}, reward_model=share_of_w5) for target in (0.01, 1000))

    assert tiny.logged(loose, "objective/kl_coef")[:3] == pytest.approx([0.1, 0.08, 0.064])
    assert last(tight, "objective/kl_coef") > 0.5
    assert last(tight, "objective/kl") < last(loose, "objective/kl") / 3


@pytest.mark.parametrize("adapt", [lambda model: model, tiny.adapted], ids=["full", "lora"])
def test_all_controls_together_resume_as_if_unbroken(adapt):
    settings = {"length_penalty_limit": 3, "reward_scaling": True, "omit_longer_than": 5, "kl_target": 0.01}
    settings |= {"num_ppo_epochs": 1, "learning_rate": 1e-2, "stop_token": "eos"}
    settings |= {"kl_horizon": 16, "max_steps": 4, "save_strategy": "steps", "save_steps": 2, "stop_token_ids": [4, 5]}
    unbroken = ppo(settings, model=adapt(tiny.policy()))

    resumed = tiny.trainer("ppo", adapt(tiny.policy()), settings=settings)
    resumed.train("out/checkpoint-2")

    assert same_weights(resumed, unbroken)
    assert tiny.logged(resumed, "objective/kl_coef") == tiny.logged(unbroken, "objective/kl_coef")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"omit_longer_than": 6}, "would omit nothing"),
        ({"kl_horizon": 100}, "no effect without `kl_target`"),
        ({"kl_target": 6, "kl_coef": 0}, "must start above 0"),
        ({"kl_target": 6, "kl_horizon": 4}, "at least a rollout"),
        ({"length_penalty_limit": 0}, "above 0"),
        ({"length_reward_target": 5}, "the only reward"),
    ],
)
def test_controls_that_could_not_act_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        tiny.trainer("ppo", settings=settings)
