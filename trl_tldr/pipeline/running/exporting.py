"""`export`: a plain model with its card, which prompts and stops as it did in training."""

from dataclasses import replace
from pathlib import Path

import torch

from trl_tldr.data.chat.borrowing import borrow_template
from trl_tldr.data.chat.defaults import build_in_defaults
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.models.weights.export import PlainModel, require_empty
from trl_tldr.pipeline.context.inputs import require_intact
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.running.hub import stage_card
from trl_tldr.publish.card_files import CARD_FILE, owners_card
from trl_tldr.publish.cards import Card, saved_card
from trl_tldr.rollouts.task import stop_tokens
from trl_tldr.runs.folder import RunFolder


def export_model(source: str, destination: Path, revision: str | None, dtype: torch.dtype) -> None:
    require_empty(destination)
    place = Path(source).resolve()
    run = RunFolder(place.parent)
    is_stage = (run.path / RECIPE_FILE).is_file() and "steps" in (run.metrics(place.name) or {})
    if is_stage:
        require_intact(run, place.name, with_critic=False)
    plain = PlainModel.load(source, revision, dtype)
    card = stage_card(run, place.name) if is_stage else saved_card(place) or _card_of_other_model(source, plain)
    if is_stage:
        _follow_recipe(plain, run, card.is_chat)
    card = replace(card, source=destination.resolve().name, is_adapter=False, model_config=plain.model.config.to_dict())
    plain.write(destination, {CARD_FILE: owners_card(place) or card.text()})


def _follow_recipe(plain: PlainModel, run: RunFolder, is_chat: bool) -> None:
    """Give the model what the run has applied from outside it."""
    recipe = load_recipe(str(run.path / RECIPE_FILE))
    if is_chat:
        if plain.tokenizer.chat_template is None:
            borrow_template(plain.tokenizer, recipe.data.chat_template)
        build_in_defaults(plain.tokenizer, recipe.data.system_prompt, recipe.data.chat_template_kwargs)
    plain.stop_tokens = stop_tokens(plain.tokenizer, None, recipe.stop_token_ids, at_eos=False, is_chat=is_chat)


def _card_of_other_model(source: str, plain: PlainModel) -> Card:
    """Of one whose training is not on record."""
    is_policy = plain.model.can_generate()
    return Card(
        kind="sft" if is_policy else "reward",
        source=source,
        base_model=source,
        data={},
        recipe={},
        settings={},
        results={},
        is_chat=plain.tokenizer.chat_template is not None,
        has_history=False,
    )
