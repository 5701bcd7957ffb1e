"""What the front ends log, under the names that TRL's `GRPOTrainer` and `RLOOTrainer` have for it."""

import torch
from torch import Tensor

from trl_tldr.objectives.losses import LossInputs
from trl_tldr.rollouts.activity import activity_metrics
from trl_tldr.trainers.ppo.batch import Batch
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.reporting import UpdateMetrics, equal_groups, reward_metrics
from trl_tldr.trainers.ppo.schedule import rollout_weights
from trl_tldr.trainers.ppo.update import token_losses


def rollout_metrics(rollout: Batch, learned: Batch, args: PPOConfig) -> dict[str, float]:
    """`learned` is the rollout as training reads it."""
    lengths, scores = rollout.lengths.float(), rollout.scores[~rollout.scores.isnan()]
    metrics = {"completions/clipped_ratio": (~rollout.ended).float().mean().item()}
    for name, own in (("length", lengths), ("terminated_length", lengths[rollout.ended])):
        metrics |= {f"completions/{how}_{name}": _reduced(own, how) for how in ("mean", "min", "max")}
    metrics |= reward_metrics(rollout.log, rollout.scores) | {
        "reward": rollout.mean_score,
        "reward_std": scores.std().item() if len(scores) > 1 else 0.0,
        "frac_reward_zero_std": equal_groups(rollout.scores, args.num_generations).float().mean().item(),
    }
    metrics |= activity_metrics(rollout.activity)
    if learned.kl is not None and not args.charges_kl_in_loss and args.kl_coef:
        metrics["kl"] = _reduced(learned.kl[learned.mask], "mean")
    if (gap := rollout.sampler_gap) is not None:
        gaps = gap[rollout.mask].abs()
        metrics |= {f"sampling/sampling_logp_difference/{how}": _reduced(gaps, how) for how in ("mean", "max")}
    return metrics


def update_metrics(sums: dict[str, Tensor], args: PPOConfig) -> dict[str, float]:
    """From the sums of `UpdateMetrics.by_episode`."""
    tokens, low, high = sums["tokens"], sums["clipped_low"], sums["clipped_high"]

    def per_token(values: Tensor) -> float:
        return (values.sum() / tokens.sum().clamp(min=1)).item()

    def share(clipped: Tensor) -> float:
        has_token_ratios = args.loss_type in ("clipped", "cispo")
        return per_token(clipped) if has_token_ratios else _reduced(clipped / tokens, "mean")

    metrics = {"entropy": per_token(sums["entropy"])}
    if args.charges_kl_in_loss:
        metrics["kl"] = per_token(sums["kl"])
    if args.loss_type == "cispo":
        return metrics | {"cispo_clip_ratio": share(high)}
    return metrics | {
        "clip_ratio/low_mean": share(low),
        "clip_ratio/low_min": _reduced(low / tokens, "min"),
        "clip_ratio/high_mean": share(high),
        "clip_ratio/high_max": _reduced(high / tokens, "max"),
        "clip_ratio/region_mean": share(low + high),
    }


def loss_metrics(learned: Batch, args: PPOConfig) -> dict[str, float]:
    """What an update on all of these episodes would log, with the entropy estimated from the sampled tokens."""
    assert learned.advantages is not None
    mask, metrics = learned.mask, UpdateMetrics()
    inputs = LossInputs(learned.logprobs, torch.zeros_like(learned.logprobs), learned.advantages, mask, args)
    terms, kl = token_losses(inputs, learned.ref_logprobs if args.charges_kl_in_loss else None, args.kl_coef)
    weights = rollout_weights(mask, torch.arange(len(mask)), args)
    metrics.add_policy(inputs, terms.clipped, -learned.logprobs, kl, weights)
    return {"loss": (weights * terms.loss).sum().item()} | update_metrics(metrics.by_episode(everywhere=False), args)


def _reduced(values: Tensor, how: str) -> float:
    """Their mean, min or max, and 0 for none."""
    return getattr(values, how)().item() if len(values) else 0.0
