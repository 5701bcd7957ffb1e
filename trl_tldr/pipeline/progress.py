"""A stage's progress bar, with the few figures worth watching. The full log goes to trainer_state.json."""

from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

WATCHED = {
    "objective/scores": "score",
    "objective/kl": "kl",
    "response/length": "tokens",
    "response/eos_rate": "eos",
    "loss": "loss",
    "accuracy": "accuracy",
    "rewards/accuracies": "accuracy",
}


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
        if figures := {short: logs[name] for name, short in WATCHED.items() if name in logs}:
            self.bar.set_postfix(figures)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        figures = (
            f"{short} {metrics[key]:.3g}" for name, short in WATCHED.items() if (key := f"eval_{name}") in metrics
        )
        if state.is_world_process_zero:
            tqdm.write(f"{self.title} validation at step {state.global_step}: {', '.join(figures)}")

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()
