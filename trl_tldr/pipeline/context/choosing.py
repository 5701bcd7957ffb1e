"""The training prompts that are held out to choose a checkpoint, so that the choice flatters no reported figure."""

import hashlib
from collections import Counter
from collections.abc import Sequence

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
