"""Trying a trained model on one post."""

import logging
from pathlib import Path

from accelerate import PartialState

from trl_tldr.data import DataConfig, encode_prompt
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.generation import generate_summaries
from trl_tldr.models.loading import load_policy, load_tokenizer
from trl_tldr.pipeline.folder import RECIPE_FILE, RunFolder
from trl_tldr.pipeline.recipe import load_recipe

logger = logging.getLogger(__name__)


def summarize(model: str, text: str, fields: dict[str, str], config: EvalConfig, seed: int) -> str:
    """Summarise with a model's folder or Hub id, or with a run folder's PPO, DPO or else SFT policy.

    The prompt is built as in the run that trained the model, with `text` in the first field that `fields` leaves open.
    """
    source, revision, data = _find_policy(model)
    tokenizer = load_tokenizer(source, revision)
    prompt, shortened = encode_prompt(data, tokenizer, _with_text(text, fields, data))
    if shortened:
        logger.warning("The post was shortened to fit %d tokens.", data.max_query_length)
    policy = load_policy(source, revision).to(PartialState().device)
    tokens = generate_summaries(policy, [tuple(prompt)], tokenizer.eos_token_id, config, seed, None).completions[0]
    if tokens[-1] != tokenizer.eos_token_id:
        logger.warning("The summary had not ended after %d tokens.", len(tokens))
    return tokenizer.decode(list(tokens), skip_special_tokens=True).strip()


def _find_policy(model: str) -> tuple[str, str | None, DataConfig]:
    path = Path(model).expanduser().resolve()
    if (path / RECIPE_FILE).is_file():
        folder, recipe = RunFolder(path), load_recipe(str(path / RECIPE_FILE))
        for stage in ("ppo", "dpo", "sft"):
            if (figures := folder.figures(stage)) is not None:
                logger.info("Using the %s policy.", stage)
                return figures.get("from") or str(path / stage), recipe.sections[stage].get("revision"), recipe.data
        raise UserError(f"{model} holds no finished policy yet.")
    in_run = path.is_dir() and (path.parent / RECIPE_FILE).is_file()
    return model, None, load_recipe(str(path.parent / RECIPE_FILE)).data if in_run else DataConfig()


def _with_text(text: str, fields: dict[str, str], data: DataConfig) -> dict[str, str]:
    if data.template is None and "prompt" not in data.columns:
        return fields | {"post": text}
    open_fields = [name for name in data.prompt_fields() if not {name, data.column(name)} & fields.keys()]
    if len(open_fields) != 1:
        raise UserError(
            f"The template needs {', '.join(data.prompt_fields())}. Give all but one as `--field NAME=TEXT`; the post "
            "fills the other."
        )
    return fields | {open_fields[0]: text}
