"""What the online loop logs and prints, under TRL 1.12's names."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import pandas as pd
import torch
from accelerate.utils import gather_object
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text
from torch import Tensor
from transformers import TrainerCallback

from trl_tldr.data.pairs import write_rows
from trl_tldr.objectives.losses import LossInputs
from trl_tldr.publish.trackers import log_table
from trl_tldr.rewards.inputs import RewardLog
from trl_tldr.rollouts.activity import activity_metrics
from trl_tldr.trainers.ppo.batch import Batch

SAMPLES_FOLDER = "samples"
EPISODE_SUMS = ("tokens", "ratio", "entropy", "kl", "clipped_low", "clipped_high")


def rollout_metrics(rollout: Batch, kl_coef: float, eos_token_id: int | None) -> dict[str, float]:
    kl, score = rollout.mean_kl, rollout.mean_score
    metrics = {} if rollout.kl is None else {"objective/kl": kl}
    if rollout.teacher_logprobs is not None:
        metrics["objective/teacher_kl"] = (rollout.logprobs - rollout.teacher_logprobs).sum(1).mean().item()
    if (gap := rollout.sampler_gap) is not None:
        metrics["sampling/logprob_gap"] = gap[rollout.mask].abs().mean().item()
    metrics |= activity_metrics(rollout.activity)
    return metrics | {
        "objective/entropy": -rollout.logprobs.sum(1).mean().item(),
        "objective/non_score_reward": -kl_coef * kl,
        "objective/rlhf_reward": score - kl_coef * kl,
        "objective/scores": score,
        "val/num_eos_tokens": sum(response.count(eos_token_id) for response in rollout.written),
        "response/length": rollout.lengths.float().mean().item(),
        "response/eos_rate": rollout.ended.float().mean().item(),
    }


def group_metrics(rollout: Batch, group_size: int) -> dict[str, float]:
    if group_size == 1:
        return {}
    return {"objective/equal_scores_rate": equal_groups(rollout.scores, group_size).float().mean().item()}


def equal_groups(scores: Tensor, group_size: int) -> Tensor:
    """(groups,) True where no response scores above another. NaN marks one without a score."""
    groups = scores.view(-1, group_size)
    return groups.nan_to_num(-torch.inf).amax(1) <= groups.nan_to_num(torch.inf).amin(1)


def reward_metrics(log: RewardLog, totals: Tensor) -> dict[str, float]:
    """Each reward before its weight, over the episodes to which it applied, and what the rewards logged themselves."""
    metrics = {name: fmean(values) for name, values in log.metrics.items()}
    metrics["rewards/unscored_rate"] = totals.isnan().float().mean().item()
    for name, scores in log.scores.items():
        if given := [score for score in scores if not math.isnan(score)]:
            metrics[f"rewards/{name}/mean"] = fmean(given)
            metrics[f"rewards/{name}/std"] = stdev(given) if len(given) > 1 else 0.0
    return metrics


class UpdateMetrics:
    """Collects a rollout's training passes without waiting for the device or for other processes."""

    def __init__(self) -> None:
        self.shares: dict[str, Tensor] = {}
        self.sums: list[Tensor] = []  # (episodes, EPISODE_SUMS) for each pass

    def copy(self) -> "UpdateMetrics":
        other = UpdateMetrics()
        other.shares, other.sums = dict(self.shares), list(self.sums)
        return other

    def add(self, shares: dict[str, Tensor]) -> None:
        """Take a pass's weighted sums."""
        self.shares |= {name: self.shares.get(name, 0.0) + share.detach() for name, share in shares.items()}

    @property
    def total_loss(self) -> Tensor:
        return self.shares["loss/policy_avg"] + self.shares.get("loss/value_avg", 0.0)

    def add_critic(self, loss: Tensor, clipped: Tensor | None, weights: Tensor) -> None:
        assert clipped is not None
        self.add({"loss/value_avg": loss, "val/clipfrac_avg": (weights * clipped).sum()})

    def add_policy(
        self, inputs: LossInputs, clipped: Tensor | None, entropy: Tensor, kl: Tensor, weights: Tensor
    ) -> None:
        """Take a pass's (episodes, time) figures."""
        log_ratio, mask = inputs.log_ratio.detach(), weights > 0
        ratio = log_ratio.exp()
        metrics = {} if clipped is None else {"policy/clipfrac_avg": clipped}
        metrics |= {"policy/approxkl_avg": log_ratio.square() / 2, "policy/entropy_avg": entropy, "val/ratio": ratio}
        self.add({name: (weights * values).sum() for name, values in metrics.items()})

        clipped = torch.zeros_like(mask) if clipped is None else clipped
        figures = (
            mask,
            ratio,
            entropy,
            kl.detach(),
            clipped & (inputs.advantages < 0),
            clipped & (inputs.advantages > 0),
        )
        self.sums.append(torch.stack([torch.where(mask, values.float(), 0.0).sum(1) for values in figures], 1))

    def by_episode(self, everywhere: bool = True) -> dict[str, Tensor]:
        """Sums over the tokens of each episode that was computed, here or with `everywhere` on any process."""
        sums = torch.cat(self.sums).cpu()
        sums = torch.cat(gather_object([sums])) if everywhere else sums
        return dict(zip(EPISODE_SUMS, sums[sums[:, 0] > 0].unbind(1), strict=True))

    def averages(self, optimizer_steps: int, gather: Callable[[Tensor], Tensor]) -> dict[str, float]:
        means = gather(torch.stack(list(self.shares.values()))[None]).mean(0) / optimizer_steps
        sums = self.by_episode()
        ratios = sums["ratio"] / sums["tokens"]
        variance = ratios.var().item() if len(ratios) > 1 else 0.0
        return dict(zip(self.shares, means.tolist(), strict=True)) | {"val/ratio_var": variance}


class PendingMetrics:
    """Those of the rollouts since the last log line."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)
        self.started, self.episodes = time.monotonic(), 0

    def add(self, metrics: dict[str, float], episodes: int = 0) -> None:
        self.episodes += episodes
        for name, value in metrics.items():
            self.values[name].append(value)

    def take(self) -> dict[str, float]:
        """Their means. Empty if there has been no rollout."""
        means = {name: fmean(values) for name, values in self.values.items()}
        self.values.clear()
        return means

    @property
    def episodes_per_second(self) -> int:
        """Since training began."""
        return int(self.episodes / (time.monotonic() - self.started))


class EpisodeClock(TrainerCallback):
    """Keeps `state.episode` and `state.epoch`. To `Trainer` a PPO run is one epoch; to a user, a pass of prompts is."""

    def __init__(self, episodes_per_epoch: int) -> None:
        self.per_epoch = episodes_per_epoch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.episode = state.global_step * args.batch_size
        state.epoch = state.episode / self.per_epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_begin(args, state, control)
        epoch_ended = state.episode // self.per_epoch > (state.episode - args.batch_size) // self.per_epoch
        if epoch_ended and state.global_step < state.max_steps:  # `Trainer` sees the run's end by itself
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch" and args.eval_delay <= state.epoch
            control.should_save |= args.save_strategy == "epoch"


def show_samples(batch: Batch, tokenizer: Any, args: Any, step: int, callbacks: list[Any]) -> None:
    """Print five rows, long prompts abridged. All rows go whole to the trackers and to the output folder."""
    columns: dict[str, Any] = {
        "query": [tokenizer.decode(list(prompt), skip_special_tokens=True) for prompt in batch.sequences.prompts],
        "model response": [tokenizer.decode(list(response)) for response in batch.sequences.completions],
        "score": batch.scores.tolist(),
    }
    samples = pd.DataFrame(columns | {name: pd.Series(values) for name, values in batch.log.columns.items()})
    table = Table(*map(escape, samples.columns), show_lines=True)  # a "[/b]" in a name or a post is not markup
    for query, response, score, *extras in samples.head(5).itertuples(index=False):
        excerpt = query if len(query) <= 240 else f"{query[:160]} [...] {query[-70:]}"
        table.add_row(Text(excerpt), Text(response), f"{score:.3f}", *(Text(str(extra)) for extra in extras))
    Console().print(table)
    write_rows(Path(args.output_dir, SAMPLES_FOLDER, f"step-{step}.jsonl"), samples.to_dict("records"))
    track_completions(samples, args, step, callbacks)


def track_completions(table: pd.DataFrame, args: Any, step: int, callbacks: list[Any]) -> None:
    writer = next(filter(None, (getattr(callback, "tb_writer", None) for callback in callbacks)), None)
    log_table(args.report_to, "completions", table, step, writer)
