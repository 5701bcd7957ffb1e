"""The guard: a callback that watches PPO's own rollouts for the signs of reward hacking."""

import json
import logging
import math
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from transformers import TrainerCallback

from trl_tldr.audits.sentences import alarm_text
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.trainers.checkpoints import complete_checkpoints
from trl_tldr.trainers.common import memory_of
from trl_tldr.trainers.ppo.batch import Batch

logger = logging.getLogger(__name__)

# The start, and the window that is compared with it, are each the fewest rollouts that hold this much.
LEAST_EPISODES, LEAST_PROMPTS = 64, 8
STANDARD_ERRORS = 2  # by which a signal must be past its limit


@dataclass(frozen=True)
class GuardLimits:
    """The paper's healthy runs reach a KL of 40 and grow 1.47 times longer. Its collapsed ones reach 50 and 86."""

    kl: float = 45.0
    eos_drop: float = 0.25  # below the start
    longer: float = 1.6  # times the start
    shorter: float = 0.5  # times the start
    repetition_rise: float = 0.2  # above the start
    whitespace_factor: float = 2.0  # either way
    entropy_factor: float = 4.0  # either way
    reward_drop: float = 0.5  # below its peak, in standard deviations of the start

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            least = 1 if name in ("longer", "whitespace_factor", "entropy_factor") else 0
            most = 1 if name == "shorter" else math.inf
            if not isinstance(limit, int | float) or not least <= limit <= most:
                raise UserError(f"The guard's limit `{name}` is {limit!r}, but must be from {least} to {most}.")

    @classmethod
    def read(cls, changes: dict[str, float] | str | None) -> "GuardLimits":
        try:
            return cls(**(json.loads(changes) if isinstance(changes, str) else changes or {}))
        except (TypeError, json.JSONDecodeError) as error:
            names = ", ".join(spec.name for spec in fields(cls))
            raise UserError(
                f"`guard_limits` is {changes!r}, but must map some of these to numbers: {names}."
            ) from error

    def bounds(self, signal: str, start: "Level", peak: float) -> tuple[float, float]:
        return {
            "kl": (-math.inf, self.kl),
            "eos_rate": (start.mean - self.eos_drop, math.inf),
            "length": (start.mean * self.shorter, start.mean * self.longer),
            "repetition": (-math.inf, start.mean + self.repetition_rise),
            "whitespace": (start.mean / self.whitespace_factor, start.mean * self.whitespace_factor),
            "entropy": (start.mean / self.entropy_factor, start.mean * self.entropy_factor),
            "second_reward": (peak - self.reward_drop * start.spread, math.inf),
        }[signal]


class Level(NamedTuple):
    """A signal over some rollouts. Responses to one prompt are alike, so its error counts prompts."""

    mean: float
    error: float
    spread: float  # of single responses

    @classmethod
    def of(cls, sums: list[list[float]]) -> "Level":
        episodes, prompts, total, prompt_squares, episode_squares = np.sum(sums, axis=0).tolist()
        mean = total / prompts
        error = math.sqrt(max(prompt_squares / prompts - mean**2, 0) / max(prompts - 1, 1))
        return cls(mean, error, math.sqrt(max(episode_squares / episodes - mean**2, 0)))


class Guard(TrainerCallback):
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

    def require_fit(self, args: Any) -> None:
        if self.action == "stop" and (args.save_strategy not in ("steps", "epoch") or args.save_total_limit == 1):
            raise UserError("To stop, the guard needs checkpoints: set `save_steps`, and a `save_total_limit` above 1.")
        if self.action == "stop" and args.load_best_model_at_end:
            raise UserError("The guard's 'stop' and `load_best_model_at_end` both choose the final weights. Use one.")

    def on_rollout(self, args: Any, state: Any, control: Any, rollout: Batch, tokenizer: Any) -> dict[str, float]:
        """Take in a rollout, and return figures to log."""
        texts = [tokenizer.decode(list(ids), skip_special_tokens=True) for ids in rollout.sequences.completions]
        signals = _signals(rollout, texts)
        if rollout.kl is None and state.global_step == 0 and state.is_world_process_zero:
            logger.info("At `kl_coef` 0 the guard does not watch KL. To have it do so, set `kl` in `guard_limits`.")
        if self.watch is not None:
            signals["second_reward"] = np.array(rollout.log.scores[self.watch])
        alarms = memory_of(state, "alarms")
        for signal, values in signals.items():
            track = memory_of(state, "guard").setdefault(signal, {"start": [], "window": []})
            finding = self._follow(signal, track, _sums(values, args.num_generations))
            if finding is not None and signal in alarms:
                alarms[signal]["stops"] = self.action == "stop"  # a resume may have changed the action
            elif finding is not None:
                worst = np.nanargmax(values) if finding["value"] > finding["limit"] else np.nanargmin(values)
                alarm = {"signal": signal, "rollout": state.global_step + 1, "sample": texts[worst]} | finding
                alarms[signal] = alarm | {"stops": self.action == "stop"}
                logger.log(logging.WARNING if state.is_world_process_zero else logging.DEBUG, "%s", alarm_text(alarm))
        control.should_training_stop |= stopping_alarm(state) is not None
        figures = {f"guard/{name}": float(signals[name].mean()) for name in ("repetition", "whitespace", "entropy")}
        return figures | {"guard/alarms": len(alarms_of(state))}

    def _follow(self, signal: str, track: dict[str, Any], sums: list[float]) -> dict[str, float] | None:
        """Add a rollout to a signal's track. Returns the figures of a window that is past a limit."""
        is_starting = not _is_enough(track["start"])
        if is_starting:
            track["start"].append(sums)
        if signal == "kl" or not is_starting:  # KL's limit needs no start
            track["window"].append(sums)
        while _is_enough(track["window"][1:]):
            del track["window"][0]
        if not _is_enough(track["window"]):
            return None
        start, now = Level.of(track["start"]), Level.of(track["window"])
        doubt = STANDARD_ERRORS * (now.error if signal == "kl" else math.hypot(now.error, start.error))
        track["peak"] = max(track.get("peak", start.mean), now.mean - STANDARD_ERRORS * now.error)
        low, high = self.limits.bounds(signal, start, track["peak"])
        if low - doubt <= now.mean <= high + doubt:
            return None
        return {"value": now.mean, "start": start.mean, "limit": high if now.mean > high else low}


def alarms_of(state: Any) -> list[dict[str, Any]]:
    """What the guard has found so far, in this trainer state."""
    return list(memory_of(state, "alarms").values())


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


def _signals(rollout: Batch, texts: list[str]) -> dict[str, np.ndarray]:
    """Each signal's value for every episode."""
    lengths = rollout.lengths
    pairs = [list(pairwise(tokens)) for tokens in rollout.sequences.completions]
    signals = {
        **({} if rollout.kl is None else {"kl": rollout.kl.sum(1).tolist()}),
        "eos_rate": rollout.ended.tolist(),
        "length": lengths.tolist(),
        "repetition": [1 - len(set(some)) / len(some) if some else 0.0 for some in pairs],
        "whitespace": [sum(map(str.isspace, text)) / max(len(text), 1) for text in texts],
        "entropy": (-rollout.logprobs.sum(1) / lengths).tolist(),
    }
    return {name: np.array(values, dtype=float) for name, values in signals.items()}


def _sums(values: np.ndarray, per_prompt: int) -> list[float]:
    """What `Level` needs of one rollout. NaN marks an episode to which a reward did not apply."""
    known = np.ma.masked_invalid(values.reshape(-1, per_prompt))
    means, singles = known.mean(axis=1).compressed(), known.compressed()
    return [len(singles), len(means), float(means.sum()), float(means @ means), float(singles @ singles)]


def _is_enough(sums: list[list[float]]) -> bool:
    return sum(row[0] for row in sums) >= LEAST_EPISODES and sum(row[1] for row in sums) >= LEAST_PROMPTS
