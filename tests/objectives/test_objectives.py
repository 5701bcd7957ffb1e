import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from trl_tldr.objectives.advantages import (
    generalized_advantages,
    kl_estimate,
    token_rewards,
    value_mask,
    whiten,
)
from trl_tldr.objectives.losses import LossInputs, clipped_loss, token_weights, value_loss
from trl_tldr.objectives.preferences import implicit_rewards, preference_loss
from trl_tldr.rollouts.scoring import Scoring

T, F = True, False


def test_score_lands_one_slot_after_the_last_token_or_on_it_in_a_full_row():
    kl = tensor([[1.0, 2.0, torch.nan, torch.nan], [1.0, 1.0, 1.0, 1.0]])
    mask = tensor([[T, T, F, F], [T, T, T, T]])

    rewards = token_rewards(tensor([5.0, 7.0]), kl, mask, kl_coef=0.5)

    assert_close(rewards, tensor([[-0.5, -1.0, 5.0, 0.0], [-0.5, -0.5, -0.5, 6.5]]))
    assert value_mask(mask).tolist() == [[T, T, T, F], [T, T, T, T]]


@pytest.mark.parametrize(
    ("penalty", "replacement", "expected"), [(None, None, 3), (1.0, None, 2), (None, -1.0, -1), (None, 0.0, 0)]
)
def test_only_an_unfinished_response_is_penalised_or_replaced(penalty, replacement, expected):
    scoring = Scoring(
        {"r": 1}, needs_end=["r"], missing_eos_penalty=penalty, missing_eos_score=replacement, is_centred=True
    )

    assert scoring.for_training([{"r": 3.0}] * 2, np.array([T, F])).tolist() == [3, expected]


def test_kl_estimators():
    logprobs, reference, mask = tensor([[0.5, 0.9]]).log(), tensor([[0.25, 0.1]]).log(), tensor([[T, F]])

    assert_close(kl_estimate(logprobs, reference, mask, "k1"), tensor([[math.log(2), 0]]))
    assert_close(kl_estimate(logprobs, reference, mask, "k3"), tensor([[0.5 - 1 + math.log(2), 0]]))


@pytest.mark.parametrize("estimator", ["k1", "k3"])
def test_kl_estimators_are_unbiased(estimator):
    policy, reference = torch.randn(2, 1, 9, generator=torch.Generator().manual_seed(0)).log_softmax(-1)

    estimates = kl_estimate(policy, reference, torch.ones(1, 9, dtype=torch.bool), estimator)

    exact = torch.nn.functional.kl_div(reference, policy, log_target=True, reduction="sum")
    assert_close((policy.exp() * estimates).sum(), exact)


@pytest.mark.parametrize(
    ("keep_mean", "sample_variance", "expected"),
    [(F, F, [-1, 1]), (T, F, [2, 4]), (F, T, [-(0.5**0.5), 0.5**0.5])],
)
def test_whitening(keep_mean, sample_variance, expected):
    values, mask = tensor([[1.0, 5.0, torch.nan]]), tensor([[T, T, F]])

    assert_close(whiten(values, mask, keep_mean=keep_mean, sample_variance=sample_variance), tensor([[*expected, 0.0]]))


def test_whitening_one_token_gives_zero():
    assert whiten(tensor([[3.0]]), tensor([[T]]), keep_mean=False, sample_variance=True).item() == 0


def test_advantages_by_hand():
    # deltas: 1 + 0.5·4 − 2 = 1 and 6 − 4 = 2; then 1 + 0.25·2
    advantages = generalized_advantages(tensor([[1.0, 6.0]]), tensor([[2.0, 4.0]]), tensor([[T, T]]), 0.5, 0.5)

    assert advantages.tolist() == [[1.5, 2.0]]


@pytest.mark.parametrize("seed", range(20))
def test_under_any_mask_the_advantages_are_those_of_the_episode_without_its_gaps(seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(1, 9, generator=generator) < 0.5
    mask[0, seed % 8], mask[0, 8] = True, False
    kl, values = torch.randn(2, 1, 9, generator=generator)
    slots = value_mask(mask)[0]
    closed_up = torch.arange(int(slots.sum()))[None] < mask.sum()

    def advantages(kl, values, mask):
        return generalized_advantages(token_rewards(tensor([3.0]), kl, mask, 0.1), values, mask, 0.9, 0.8)

    found = advantages(kl, torch.where(slots, values, torch.nan), mask)

    assert_close(found[:, slots], advantages(kl[:, slots], values[:, slots], closed_up))
    assert not found[:, ~slots].any()


@pytest.mark.parametrize("seed", range(5))
def test_advantages_with_lambda_one_are_the_discounted_return_less_the_value(seed):
    rewards, values = torch.randn(2, 3, 7, generator=torch.Generator().manual_seed(seed))

    returns = torch.stack([(rewards[:, t:] * 0.9 ** torch.arange(7 - t)).sum(1) for t in range(7)], dim=1)

    assert_close(
        generalized_advantages(rewards, values, torch.ones(3, 7, dtype=torch.bool), 0.9, 1.0), returns - values
    )


def test_policy_loss_clips_only_moves_that_the_advantage_favours():
    log_ratio = tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    config = SimpleNamespace(cliprange=0.2, cliprange_high=None)

    loss, clipped = clipped_loss(LossInputs(None, log_ratio, tensor([2.0, -2.0, 2.0, -2.0]), None, config))
    loss.sum().backward()

    assert_close(loss, tensor([-2.4, 3.0, -1.0, 1.6]))
    assert clipped.tolist() == [T, F, F, T]
    assert_close(log_ratio.grad, tensor([0.0, 3.0, -1.0, 0.0]))


def test_value_loss_takes_the_worse_of_the_plain_and_the_clipped_error():
    loss, clipped = value_loss(tensor([1.0, -1.0]), tensor([0.0, 0.0]), tensor([2.0, 2.0]), clip=0.5)

    assert_close(loss, tensor([1.5**2 / 2, 3**2 / 2]))
    assert clipped.tolist() == [T, F]


def test_token_weights_make_chunks_weigh_the_same():
    mask = tensor([[T, T, T], [T, F, F], [T, T, F]])

    assert_close(
        token_weights(mask, "micro_batch", 2), tensor([[1 / 8, 1 / 8, 1 / 8], [1 / 8, 0, 0], [1 / 4, 1 / 4, 0]])
    )


def test_preference_losses():
    rewards = implicit_rewards(tensor([-1.0, -9.0]), tensor([-1.0 - 2 * math.log(3), -9.0]), beta=0.5)

    assert_close(preference_loss(*rewards.chunk(2)), tensor(math.log(4 / 3)))
    assert_close(preference_loss(*rewards.chunk(2), margin=math.log(3)), tensor(math.log(2)))
