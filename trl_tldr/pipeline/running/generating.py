"""Trying a trained model on a prompt, or on a file of them. Prompts are built as in the run that trained it."""

import json
import logging
import os
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from trl_tldr.data import DataConfig
from trl_tldr.data.chat.borrowing import borrow_template
from trl_tldr.data.config import PAPER_QUERY_LENGTH
from trl_tldr.data.files import read_text, rows_in
from trl_tldr.data.loading import COLUMNS, build_prompt
from trl_tldr.data.schemas import wanted_columns
from trl_tldr.data.templates import PAPER_TEMPLATES, template_fields
from trl_tldr.data.truncation import Prompt
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import sample_episodes
from trl_tldr.kinds import DEFAULT_START, RECIPE_FILE
from trl_tldr.models.devices import has_native_bf16, to_device
from trl_tldr.models.weights.loading import load_policy, load_tokenizer
from trl_tldr.pipeline.context.environments import environment_for
from trl_tldr.pipeline.context.inputs import require_intact
from trl_tldr.pipeline.recipe.fields import require_known
from trl_tldr.pipeline.recipe.loading import CHAT_RESPONSE_LENGTH, Recipe, load_recipe
from trl_tldr.records import Row
from trl_tldr.rollouts.episode import ASKED, COLLATED
from trl_tldr.rollouts.task import Task, stop_tokens
from trl_tldr.runs.folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass
class Generator:
    source: str
    revision: str | None
    recipe: Recipe | None
    data: DataConfig
    prompt_field: str  # that held the text of a prompt in training
    tokenizer: Any
    stage: str | None = None  # of the recipe, whose tools the policy has

    @classmethod
    def find(cls, model: str, expects_post: bool) -> "Generator":
        """A model's folder or Hub id, or a run folder's last online, DPO or else SFT policy.

        A model without a run is given the paper's prompt if it `expects_post`, and else its chat template if any.
        """
        source, revision, recipe, stage, metrics = find_policy(model)
        tokenizer, data = load_tokenizer(source, revision), recipe.data if recipe else DataConfig()
        borrow_template(tokenizer, data.chat_template)
        field = metrics.get("prompt_field", "post" if expects_post else "prompt")
        is_chat = metrics.get("is_chat", "prompt_field" not in metrics and not expects_post and tokenizer.chat_template)
        return cls(source, revision, recipe, replace(data, chat=data.chat or bool(is_chat)), field, tokenizer, stage)

    def prompt_from(self, text: str, fields: dict[str, str]) -> Prompt:
        """`text` goes in the first field that `fields` leaves open."""
        data, others = self.data, {"system"} if self.data.chat else set()
        if data.template is None and "prompt" not in data.columns:
            others |= {*template_fields(PAPER_TEMPLATES.get(self.prompt_field, "{prompt}"))} - {self.prompt_field}
            hint = f" Beside the text, this model's prompt takes: {', '.join(sorted(others)) or 'nothing'}."
            require_known(fields, others, hint=hint)
            return build_prompt(data, self.tokenizer, fields | {self.prompt_field: text})
        require_known(fields, [*others, *data.prompt_fields(), *map(data.column, data.prompt_fields())])
        open_fields = [name for name in data.prompt_fields() if not {name, data.column(name)} & fields.keys()]
        if len(open_fields) != 1:
            raise UserError(
                f"The template needs {', '.join(data.prompt_fields())}. Give all but one as `--field NAME=TEXT`; the "
                "text fills the other."
            )
        return build_prompt(data, self.tokenizer, fields | {open_fields[0]: text})

    def prompts_in(self, file: Path) -> tuple[list[Row], list[Prompt]]:
        """A data file's rows, or a text file's lines."""
        if is_text := file.name.lower().removesuffix(".gz").endswith(".txt"):
            lines = enumerate(read_text(file).split("\n"), 1)
            found = [(f"{file}, line {number}", {"prompt": line.strip()}) for number, line in lines if line.strip()]
        else:
            found = rows_in(file, wanted_columns(self.data))
        rows, prompts = [], []
        for place, row in found:
            try:
                prompts.append(
                    self.prompt_from(row["prompt"], {}) if is_text else build_prompt(self.data, self.tokenizer, row)
                )
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            rows.append(row)
        if not rows:
            raise UserError(f"{file} has no prompts.")
        return rows, prompts

    def answer(
        self, prompts: list[Prompt], rows: list[Row], temperature: float, length: int | None, seed: int
    ) -> list[Row]:
        """Each prompt's `response`, whether that `ended`, and any turns. An environment's `reset` reads the `rows`."""
        recipe, usual = self.recipe, CHAT_RESPONSE_LENGTH if self.data.chat else SamplingConfig.response_length
        length = (recipe and recipe.response_length) or usual if length is None else length
        config = SamplingConfig(temperature=temperature, response_length=length)
        if shortened := sum(prompt.shortened for prompt in prompts):
            limit = self.data.max_query_length or PAPER_QUERY_LENGTH
            logger.warning("%s shortened to fit %d tokens.", _counted(shortened, "prompt"), limit)
        in_bf16 = recipe and recipe.lora and recipe.sections[DEFAULT_START].get("bf16") and has_native_bf16()
        options = {
            "quantization": recipe and recipe.quantization,
            "dtype": torch.bfloat16 if in_bf16 else torch.float32,
        }
        policy = to_device(load_policy(self.source, self.revision, **options), PartialState().device)  # type: ignore[arg-type]
        stops = stop_tokens(
            self.tokenizer, policy.generation_config.eos_token_id, recipe.stop_token_ids if recipe else ()
        )
        environment = environment_for(recipe, self.stage, self.tokenizer) if recipe else None
        task = Task(self.tokenizer, itemgetter(COLLATED), stops, length, environment=environment)
        examples = [
            {COLUMNS: json.dumps(row, default=str), ASKED: prompt.text, COLLATED: tuple(prompt.ids)}
            for row, prompt in zip(rows, prompts, strict=True)
        ]
        episodes = sample_episodes(task, policy, examples, config, seed, "Sampling" if len(prompts) > 1 else None)
        if unended := sum(not episode.ended for episode in episodes):
            logger.warning("%s cut off at the token limit of %d.", _counted(unended, "response"), length)
        return [{"response": one.completion.strip(), "ended": one.ended} | one.conversation for one in episodes]


def _counted(count: int, noun: str) -> str:
    return f"1 {noun} was" if count == 1 else f"{count:,} {noun}s were"


def find_policy(model: str) -> tuple[str, str | None, Recipe | None, str | None, dict[str, Any]]:
    """The model, its revision, its run's recipe, its stage and that one's figures."""
    path = Path(model).expanduser().resolve()
    folder = RunFolder(path if (path / RECIPE_FILE).is_file() else path.parent)
    kinds = folder.kinds() if (folder.path / RECIPE_FILE).is_file() else {}
    stages = [name for name in reversed(kinds) if kinds[name].makes == "policy"]
    stages.sort(key=lambda name: (not kinds[name].trains, not kinds[name].is_online, not kinds[name].predictor))
    if path != folder.path and not (stages := [name for name in stages if name == path.name]):
        return os.path.expanduser(model), None, None, None, {}
    recipe = load_recipe(str(folder.path / RECIPE_FILE))
    for stage in stages:
        if (metrics := folder.metrics(stage)) is not None:
            require_intact(folder, stage, with_critic=False)
            logger.info("Using the %s policy.", stage)
            source = metrics.get("from") or str(folder.path / stage)
            revision = recipe.revision if source == recipe.model else None
            return source, recipe.sections[stage].get("revision", revision), recipe, stage, metrics
    raise UserError(f"{model} holds no finished policy yet.")
