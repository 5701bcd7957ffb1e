"""Trying a trained model on one post."""

import logging
import os
from pathlib import Path

import torch
from accelerate import PartialState

from trl_tldr.data import DataConfig, encode_prompt
from trl_tldr.data.templates import PAPER_TEMPLATES, template_fields
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import generate_summaries
from trl_tldr.kinds import DEFAULT_START
from trl_tldr.models.devices import has_native_bf16, placed
from trl_tldr.models.weights.loading import load_policy, load_tokenizer
from trl_tldr.pipeline.recipe.fields import require_known
from trl_tldr.pipeline.recipe.loading import RECIPE_FILE, Recipe, load_recipe
from trl_tldr.pipeline.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def summarize(model: str, text: str, fields: dict[str, str], config: SamplingConfig, seed: int) -> str:
    """Summarise with a model's folder or Hub id, or with a run folder's last online, DPO or else SFT policy.

    The prompt is built as in the run that trained the model, with `text` in the first field that `fields` leaves open.
    """
    source, revision, recipe, prompt_field = _find_policy(model)
    data, quantization = (DataConfig(), None) if recipe is None else (recipe.data, recipe.quantization)
    tokenizer = load_tokenizer(source, revision)
    prompt, shortened = encode_prompt(data, tokenizer, _with_text(text, fields, data, prompt_field))
    if shortened:
        logger.warning("The post was shortened to fit %d tokens.", data.max_query_length)
    in_bf16 = recipe and recipe.lora and recipe.sections[DEFAULT_START].get("bf16") and has_native_bf16()
    policy = load_policy(
        source, revision, quantization=quantization, dtype=torch.bfloat16 if in_bf16 else torch.float32
    )
    policy = placed(policy, PartialState().device)
    tokens = generate_summaries(policy, [tuple(prompt)], tokenizer.eos_token_id, config, seed, None).completions[0]
    if tokens[-1] != tokenizer.eos_token_id:
        logger.warning("The summary had not ended after %d tokens.", len(tokens))
    return tokenizer.decode(list(tokens), skip_special_tokens=True).strip()


def _find_policy(model: str) -> tuple[str, str | None, Recipe | None, str]:
    """The model, its revision, its run's recipe, and the field that held the text of a prompt."""
    path = Path(model).expanduser().resolve()
    folder = RunFolder(path if (path / RECIPE_FILE).is_file() else path.parent)
    kinds = folder.kinds() if (folder.path / RECIPE_FILE).is_file() else {}
    stages = [name for name in reversed(kinds) if kinds[name].makes == "policy"]
    stages.sort(key=lambda name: (not kinds[name].trains, kinds[name].clock != "episode"))
    if path != folder.path and not (stages := [name for name in stages if name == path.name]):
        return os.path.expanduser(model), None, None, "post"
    recipe = load_recipe(str(folder.path / RECIPE_FILE))
    for stage in stages:
        if (figures := folder.figures(stage)) is not None:
            logger.info("Using the %s policy.", stage)
            source = figures.get("from") or str(folder.path / stage)
            return source, recipe.sections[stage].get("revision"), recipe, figures.get("prompt_field", "post")
    raise UserError(f"{model} holds no finished policy yet.")


def _with_text(text: str, fields: dict[str, str], data: DataConfig, prompt_field: str) -> dict[str, str]:
    if data.template is None and "prompt" not in data.columns:
        known = [
            name for name in template_fields(PAPER_TEMPLATES.get(prompt_field, "{prompt}")) if name != prompt_field
        ]
        require_known(
            fields, known, hint=f" Beside the text, this model's prompt takes: {', '.join(known) or 'nothing'}."
        )
        return fields | {prompt_field: text}
    require_known(fields, [*data.prompt_fields(), *map(data.column, data.prompt_fields())])
    open_fields = [name for name in data.prompt_fields() if not {name, data.column(name)} & fields.keys()]
    if len(open_fields) != 1:
        raise UserError(
            f"The template needs {', '.join(data.prompt_fields())}. Give all but one as `--field NAME=TEXT`; the post "
            "fills the other."
        )
    return fields | {open_fields[0]: text}
