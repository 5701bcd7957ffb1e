"""Watching a stage: its run in a tracker, and a progress bar with a few figures. trainer_state.json has them all."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.runs.folder import RunFolder

WATCHED = {
    "objective/scores": "score",
    "objective/kl": "kl",
    "response/length": "tokens",
    "response/eos_rate": "eos",
    "loss": "loss",
    "accuracy": "accuracy",
    "rewards/accuracies": "accuracy",
}


def tracker_name(name: str, recipe: Recipe) -> str:
    """A `run_name` that several stages have, or else the run's folder, is followed by the stage's name."""
    given = [section.get("run_name") for section in recipe.sections.values()]
    own = recipe.sections[name].get("run_name")
    return str(own) if own and given.count(own) == 1 else f"{own or RunFolder(Path(recipe.output_dir)).name}-{name}"


def _watched(logs: dict[str, Any]) -> dict[str, float]:
    rewards = {found[1]: value for name, value in logs.items() if (found := re.fullmatch("rewards/(.+)/mean", name))}
    return rewards | {short: logs[name] for name, short in WATCHED.items() if name in logs}


class StageProgress(TrainerCallback):
    def __init__(self, title: str) -> None:
        self.title = title
        self.bar = tqdm(disable=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        hidden = not state.is_world_process_zero
        self.bar = tqdm(desc=self.title, total=state.max_steps, initial=state.global_step, unit="step", disable=hidden)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if metrics := _watched(logs):
            self.bar.set_postfix(metrics)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        logs = {name.removeprefix("eval_"): value for name, value in metrics.items()}
        shown = (f"{short} {value:.3g}" for short, value in _watched(logs).items())
        if state.is_world_process_zero:
            tqdm.write(f"{self.title} validation at step {state.global_step}: {', '.join(shown)}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()


class _OnLog(TrainerCallback):
    def __init__(self, function: Callable[[dict[str, Any]], object], stage: str) -> None:
        self.function, self.stage = function, stage

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero:
            self.function({**logs, "stage": self.stage, "step": state.global_step})


def as_callback(given: Any, stage: str) -> Any:
    return given if _is_trainer_callback(given) else _OnLog(given, stage)


def require_callbacks(callbacks: Sequence[Any]) -> None:
    for given in callbacks:
        if _is_trainer_callback(given):
            continue
        try:
            inspect.signature(given).bind({})
        except TypeError as error:
            raise UserError(
                f"A callback is a `TrainerCallback`, or a function that takes one dict of metrics, not {given!r:.80}."
            ) from error
        except ValueError:  # a built-in such as `print` has no signature
            continue


def _is_trainer_callback(given: Any) -> bool:
    return issubclass(given if inspect.isclass(given) else type(given), TrainerCallback)
