"""Each control's formula, on numbers worked by hand."""

import math

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from trl_tldr.objectives import length
from trl_tldr.objectives.losses import token_weights
from trl_tldr.objectives.preferences import preference_loss


def test_the_length_only_reward_peaks_at_the_target_and_is_negative_past_twice_that():
    assert_close(length.length_only_reward(tensor([0, 10, 20, 30, 50]), 20), tensor([0, 0.5, 1, 0.5, -0.5]))


def test_the_length_penalty_is_a_bonus_below_the_limit_in_units_of_the_spread():
    assert_close(length.with_length_penalty(torch.ones(3), tensor([5, 10, 20]), 10, 2.0), tensor([2.0, 1, -1]))


def test_scaling_is_not_clipped_and_survives_constant_scores():
    assert_close(length.scaled_scores(tensor([1.0, 9.0]), 3.0, 2.0), tensor([-1.0, 3.0]))
    assert_close(length.scaled_scores(tensor([3.0, 3.0]), 3.0, 0.0), torch.zeros(2))


@pytest.mark.parametrize(("kl", "expected"), [(6.0, 0.1), (6.6, 0.101), (60.0, 0.102), (0.0, 0.098)])
def test_the_kl_coefficient_follows_an_error_that_is_clipped_at_a_fifth(kl, expected):
    assert length.adapted_kl_coef(0.1, kl, target=6, episodes=100, horizon=1000) == pytest.approx(expected)


def test_length_regularised_dpo_grants_a_longer_chosen_answer_part_of_its_margin():
    margin = length.length_margin(tensor([30]), tensor([20]), alpha=0.05)

    loss = preference_loss(tensor([0.3]), tensor([0.1]), margin)

    assert loss.item() == pytest.approx(math.log(1 + math.exp(-(0.2 + 0.5))))


def test_odins_term_rewards_a_length_head_and_punishes_either_sign_in_the_quality_head():
    lengths, half = tensor([1.0, 2, 3]), tensor([1.0, 3, 2])  # these two correlate at 1/2

    assert length.odin_length_loss(-half, lengths, lengths).item() == pytest.approx(0.5 - 1)
    assert length.odin_length_loss(half, -lengths, lengths).item() == pytest.approx(0.5 + 1)


@pytest.mark.parametrize("seed", range(3))
def test_pearson_is_numpys(seed):
    first, second = np.random.default_rng(seed).normal(size=(2, 20))

    assert length.pearson(tensor(first), tensor(second)).item() == pytest.approx(np.corrcoef(first, second)[0, 1])


def test_equal_lengths_give_no_correlation_and_no_gradient():
    rewards = tensor([1.0, 2.0], requires_grad=True)

    length.pearson(rewards, torch.ones(2)).backward()

    assert rewards.grad.tolist() == [0, 0]


def test_a_micro_batch_of_omitted_responses_takes_no_share_of_the_loss():
    mask = tensor([[True, True], [False, False]])

    assert token_weights(mask, "micro_batch", 1).tolist() == [[0.5, 0.5], [0, 0]]
