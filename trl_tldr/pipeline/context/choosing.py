"""Choosing a checkpoint, on training prompts that are held out so that the choice flatters no reported figure."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from transformers import TrainerCallback

from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.stage import StageSpec

LARGEST_SHARE = 0.1  # of the training rows
USUAL_ROWS = 256


def chooses_on_training_rows(stage: StageSpec) -> bool:
    return stage.values.get("choose_on") == "train"


def held_out(stage: StageSpec, prompts: Sequence[str]) -> set[str]:
    """Of these prompts, one for each training row. No seed decides them, so all seeds choose on the same ones."""
    rows_of = Counter(prompts)
    if len(rows_of) < 2:
        raise UserError(f"`{stage.name}.load_best_model_at_end` holds training prompts out, but there is only one.")
    room = min(stage.values.get("max_eval_rows") or USUAL_ROWS, LARGEST_SHARE * len(prompts))
    held: set[str] = set()
    for prompt in sorted(rows_of, key=lambda prompt: hashlib.sha256(prompt.encode()).digest())[:-1]:
        if room <= 0:
            break
        held.add(prompt)
        room -= rows_of[prompt]
    return held


class SaveBest(TrainerCallback):
    """Saves each step that is the best so far. `Trainer` would keep the last step if the best was not due a save."""

    def __init__(self, stage: str, metric: str) -> None:
        self.stage, self.metric = stage, metric

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        value, best = given["metrics"].get(f"eval_{self.metric}"), state.best_metric
        if value is None:
            raise UserError(
                f"`{self.stage}.metric_for_best_model` is {self.metric}, which has no value on the prompts that choose "
                f"the checkpoint. Name another, or raise `{self.stage}.max_eval_rows` if it applies to few prompts."
            )
        if best is None or (value > best if args.greater_is_better else value < best):
            control.should_save = True
