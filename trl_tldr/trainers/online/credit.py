"""From a scored rollout to each token's advantage, as the config asks."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from trl_tldr.objectives.advantages import generalized_advantages, length_adaptive_lambda, token_rewards, whiten
from trl_tldr.objectives.estimators import Outcomes
from trl_tldr.objectives.ppo import importance_weights
from trl_tldr.objectives.preferences import best_against_worst, implicit_rewards
from trl_tldr.trainers.online.config import OnlineConfig
from trl_tldr.trainers.online.rollout import Rollout


def with_advantages(rollout: Rollout, kl_coef: float, args: OnlineConfig) -> Rollout:
    rewards, mask = rewards_of(rollout, kl_coef, args), rollout.mask
    values = torch.zeros_like(rewards) if rollout.values is None else rollout.values
    outcomes = Outcomes(rewards, values, mask, args.num_generations, args.gamma, _lambdas(mask.sum(1), args))
    advantages = args.estimator.advantages(outcomes)
    if args.whiten_advantages:
        advantages = _whiten(advantages, mask, args, keep_mean=False)
    if (gap := rollout.sampler_gap) is not None and args.vllm_importance_sampling_correction:
        # The clipped loss is linear in a weight that is not negative, so it can go into the advantage.
        advantages = advantages * importance_weights(gap, args.vllm_importance_sampling_mode, *args.importance_bounds)
    returns = None if rollout.values is None else critic_targets(rewards, values, mask.sum(1), args)
    return replace(rollout, rewards=rewards, advantages=torch.where(mask, advantages, 0.0), returns=returns)


def with_preferences(
    rollout: Rollout, logprobs: Tensor, episodes: Tensor, beta: float, args: OnlineConfig
) -> tuple[Rollout, Tensor]:
    """The advantages whose policy gradient is DPO's gradient, and DPO's loss on these episodes, which are whole groups.

    As advantages, a pair's two responses can be in different passes or processes.
    """
    assert rollout.ref_logprobs is not None
    totals, groups = logprobs.sum(1).requires_grad_(), episodes.sort().values.view(-1, args.num_generations)
    scores = torch.where(rollout.mask[:, 0], rollout.scores, torch.nan)
    loss = best_against_worst(implicit_rewards(totals, rollout.ref_logprobs.sum(1), beta)[groups], scores[groups])
    (slopes,) = torch.autograd.grad(loss, totals)
    return replace(rollout, advantages=-len(episodes) * slopes[:, None] * rollout.mask), loss.detach()


def rewards_of(rollout: Rollout, kl_coef: float, args: OnlineConfig) -> Tensor:
    """(episodes, time) the score and, unless they are in the loss, the KL penalties."""
    kl = rollout.kl if args.kl_in == "reward" and rollout.kl is not None else torch.zeros_like(rollout.logprobs)
    rewards = token_rewards(rollout.scores, kl, rollout.mask, kl_coef)
    return _whiten(rewards, rollout.value_mask, args, keep_mean=True) if args.whiten_rewards else rewards


def critic_targets(rewards: Tensor, values: Tensor, lengths: Tensor, args: OnlineConfig) -> Tensor:
    """(episodes, time) λ-returns. Each row depends on its own episode alone."""
    lam = _lambdas(lengths, args) if args.critic_lam is None else args.critic_lam
    return generalized_advantages(rewards, values, args.gamma, lam) + values


def _lambdas(lengths: Tensor, args: OnlineConfig) -> Tensor:
    if args.lam_length_factor is None:
        return torch.full_like(lengths, args.lam, dtype=torch.float32)
    return length_adaptive_lambda(lengths, args.lam_length_factor)


def _whiten(values: Tensor, mask: Tensor, args: OnlineConfig, keep_mean: bool) -> Tensor:
    parts = args.world_size if args.whitening_scope == "process" else 1
    whiten_part = partial(whiten, keep_mean=keep_mean, sample_variance=args.whitening_variance == "sample")
    return torch.cat(list(map(whiten_part, values.chunk(parts), mask.chunk(parts))))
