"""The guard: a callback that watches PPO's own rollouts for the signs of reward hacking."""

import logging
import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import numpy as np

from trl_tldr.audits.alarms import alarm_text
from trl_tldr.audits.collapse_signals import COLLAPSE_SIGNALS, collapse_signals
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.rewards.scorers import Reward
from trl_tldr.trainers.checkpoints import complete_checkpoints
from trl_tldr.trainers.common import memory_of
from trl_tldr.trainers.ppo.batch import Batch
from trl_tldr.trainers.ppo.guard_limits import GuardLimits, Level, Start
from trl_tldr.trainers.ppo.intent import intended_changes
from trl_tldr.trainers.ppo.watch import RolloutWatch

logger = logging.getLogger(__name__)

# The start, and the window that is compared with it, are each the fewest rollouts that hold this much.
LEAST_EPISODES, LEAST_PROMPTS = 64, 8
LEAST_COMPARED_PROMPTS = 64  # in the window of a signal that compares prompts, as a few may share a right answer
STANDARD_ERRORS = 2  # by which a signal must be past its limit
READ_PROMPTS = 128  # of a rollout, for the signs of collapse. More would cost time and tell no more

Signals = dict[str, np.ndarray]  # each one's value for every episode
Bounds = Callable[[str, Level, float], tuple[float, float]]  # of a signal, from its start and its peak


class CollapseWatch(RolloutWatch):
    """Warns once for each sign that the responses have collapsed. A trainer without a guard has one."""

    action, limits = "warn", GuardLimits()

    def on_rollout(self, args: Any, state: Any, control: Any, rollout: Batch, tokenizer: Any) -> dict[str, float]:
        super().on_rollout(args, state, control, rollout, tokenizer)
        read, sequences = READ_PROMPTS * args.num_generations, rollout.as_sampled.sequences
        prompts = sequences.prompts[:read]
        asked = {ids: tokenizer.decode(list(ids), skip_special_tokens=True) for ids in set(prompts)}
        texts = [tokenizer.decode(list(ids), skip_special_tokens=True) for ids in rollout.as_sampled.written]
        signals = collapse_signals([asked[ids] for ids in prompts], texts[:read])
        metrics = self._watch(args, state, rollout, texts, signals)
        control.should_training_stop |= stopping_alarm(state) is not None
        return metrics

    def _watch(self, args: Any, state: Any, rollout: Batch, texts: list[str], signals: Signals) -> dict[str, float]:
        self._raise_alarms(
            args, state, texts, signals, lambda signal, start, _: self.limits.collapse_bounds(signal, start)
        )
        return {}

    def _raise_alarms(self, args: Any, state: Any, texts: list[str], signals: Signals, bounds: Bounds) -> None:
        alarms = memory_of(state, "alarms")
        for signal, values in _applying(signals).items():
            track = memory_of(state, "guard").setdefault(signal, {"start": [], "window": []})
            finding = _follow(signal, track, _sums(values, args.num_generations), bounds)
            if finding is not None and signal in alarms:
                alarms[signal]["stops"] = self.action == "stop"  # a resume may have changed the action
            elif finding is not None:
                worst = np.nanargmax(values) if finding["value"] > finding["limit"] else np.nanargmin(values)
                alarm = {"signal": signal, "rollout": state.global_step + 1, "sample": texts[worst]} | finding
                alarms[signal] = alarm | {"stops": self.action == "stop"}
                logger.log(logging.WARNING if state.is_world_process_zero else logging.DEBUG, "%s", alarm_text(alarm))


class Guard(CollapseWatch):
    """Says once for each signal that it has passed its limit. `PPOConfig(guard="warn")` adds one.

    Args:
        action: "stop" also ends training, and puts the last healthy checkpoint's weights back.
        watch: The name of one of the trainer's rewards, usually of weight 0, that should not fall.
    """

    def __init__(
        self, action: Literal["warn", "stop"] = "warn", limits: GuardLimits | None = None, watch: str | None = None
    ) -> None:
        if action not in ("warn", "stop"):
            raise UserError(f"The guard's action is {action!r}, but must be 'warn' or 'stop'.")
        self.action, self.limits, self.watch = action, limits or GuardLimits(), watch
        self.rewards: list[Reward] = []  # that train. The trainer sets them

    def require_fit(self, args: Any) -> None:
        if self.action == "stop" and (args.save_strategy not in ("steps", "epoch") or args.save_total_limit == 1):
            raise UserError("To stop, the guard needs checkpoints: set `save_steps`, and a `save_total_limit` above 1.")
        if self.action == "stop" and args.load_best_model_at_end:
            raise UserError("The guard's 'stop' and `load_best_model_at_end` both choose the final weights. Use one.")

    def _watch(self, args: Any, state: Any, rollout: Batch, texts: list[str], signals: Signals) -> dict[str, float]:
        signals = _signals(rollout, texts) | signals
        if rollout.kl is None and state.global_step == 0 and state.is_world_process_zero:
            logger.info("At `kl_coef` 0 the guard does not watch KL. To have it do so, set `kl` in `guard_limits`.")
        if self.watch is not None:
            signals["second_reward"] = np.array(rollout.as_sampled.log.scores[self.watch])
        bounds = partial(self.limits.bounds, task=self._task(args, state, rollout.as_sampled))
        self._raise_alarms(args, state, texts, signals, bounds)
        logged = _applying({name: signals[name] for name in (*COLLAPSE_SIGNALS, "whitespace", "entropy")})
        metrics = {f"guard/{name}": float(np.nanmean(values)) for name, values in logged.items()}
        return metrics | {"guard/alarms": len(alarms_of(state))}

    def _task(self, args: Any, state: Any, rollout: Batch) -> Start:
        """Takes in the rollout, if it is one of the start's."""
        start = memory_of(state, "guard").get("length", {}).get("start", [])
        lengths, memory = rollout.lengths, memory_of(state, "guard_task")
        if is_starting := not _is_enough(start):
            start = [*start, _sums(lengths.double().numpy(), args.num_generations)]
            memory["ended_lengths"] = memory.get("ended_lengths", []) + lengths[rollout.ended].tolist()
        length = Level.of(start).mean
        ended = memory.get("ended_lengths", [length])  # a checkpoint of an earlier release has none
        intended = intended_changes(args, rollout, self.rewards, memory.setdefault("rewards", {}), is_starting)
        return Start(length, fmean(ended) if ended else 0.0, intended)


def _follow(signal: str, track: dict[str, Any], sums: list[float], bounds: Bounds) -> dict[str, float] | None:
    """Add a rollout to a signal's track. Returns the figures of a window that is past a limit."""
    compares_prompts = signal in COLLAPSE_SIGNALS and COLLAPSE_SIGNALS[signal].compares_prompts
    fills_window = partial(_is_enough, prompts=LEAST_COMPARED_PROMPTS if compares_prompts else LEAST_PROMPTS)
    is_starting = not _is_enough(track["start"])
    if is_starting:
        track["start"].append(sums)
    if signal == "kl" or not is_starting:  # KL's limit needs no start
        track["window"].append(sums)
    while fills_window(track["window"][1:]):
        del track["window"][0]
    if not fills_window(track["window"]):
        return None
    start, now = Level.of(track["start"]), Level.of(track["window"])
    doubt = STANDARD_ERRORS * (now.error if signal == "kl" else math.hypot(now.error, start.error))
    track["peak"] = max(track.get("peak", start.mean), now.mean - STANDARD_ERRORS * now.error)
    low, high = bounds(signal, start, track["peak"])
    if low - doubt <= now.mean <= high + doubt:
        return None
    return {"value": now.mean, "start": start.mean, "limit": high if now.mean > high else low}


def alarms_of(state: Any) -> list[dict[str, Any]]:
    """What the guard has found so far, in this trainer state, earliest first. A checkpoint keeps no order."""
    return sorted(memory_of(state, "alarms").values(), key=itemgetter("rollout", "signal"))


def stopping_alarm(state: Any) -> dict[str, Any] | None:
    return next((alarm for alarm in alarms_of(state) if alarm["stops"]), None)


def healthy_checkpoint(folder: str, alarm: dict[str, Any]) -> Path:
    """The newest whose policy has been sampled without an alarm. Rollout n samples the weights of step n − 1."""
    for step, checkpoint in complete_checkpoints(folder):
        if step < alarm["rollout"] - 1:
            return checkpoint
    raise RunStopped(
        f"{alarm_text(alarm)}\nNo checkpoint is older than that. Delete '{folder}', and start again with a lower "
        "`save_steps` or a higher `kl_coef`."
    )


def _signals(rollout: Batch, texts: list[str]) -> Signals:
    """Those that only a guard watches. The reference reads only the episodes that are trained on."""
    sampled = rollout.as_sampled
    lengths = sampled.lengths
    signals = {
        **({} if rollout.kl is None else {"kl": rollout.kl.sum(1).tolist()}),
        "eos_rate": sampled.ended.tolist(),
        "length": lengths.tolist(),
        "whitespace": [sum(map(str.isspace, text)) / max(len(text), 1) for text in texts],
        "entropy": (-sampled.logprobs.sum(1) / lengths).tolist(),
    }
    return {name: np.array(values, dtype=float) for name, values in signals.items()}


def _applying(signals: Signals) -> Signals:
    return {name: values for name, values in signals.items() if not np.isnan(values).all()}


def _sums(values: np.ndarray, per_prompt: int) -> list[float]:
    """What `Level` needs of one rollout. NaN marks an episode to which the signal did not apply."""
    known = np.ma.masked_invalid(values.reshape(-1, per_prompt))
    means, singles = known.mean(axis=1).compressed(), known.compressed()
    return [len(singles), len(means), float(means.sum()), float(means @ means), float(singles @ singles)]


def _is_enough(sums: list[list[float]], prompts: int = LEAST_PROMPTS) -> bool:
    return sum(row[0] for row in sums) >= LEAST_EPISODES and sum(row[1] for row in sums) >= prompts
