"""What a stage works with: the run's one tokenizer, its data, and the models of earlier stages."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import release_memory
from datasets import Dataset
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, set_seed

from trl_tldr.data import DataReport, load_comparisons, load_summaries
from trl_tldr.data.pairs import write_rows
from trl_tldr.data.sources import NEWS_SPLIT
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import SCORE_OFFSET
from trl_tldr.models.scoring import follow_transformers_scoring
from trl_tldr.models.weights.adapters import Backbone
from trl_tldr.models.weights.loading import load_policy, load_reward_model, load_tokenizer, merged
from trl_tldr.pipeline.folder import RunFolder
from trl_tldr.pipeline.recipe import Recipe
from trl_tldr.pipeline.settings import Stage
from trl_tldr.trainers.engines import half_precision
from trl_tldr.trainers.pairs import rows_by_prompt
from trl_tldr.trainers.ppo.base import CRITIC_FOLDER

logger = logging.getLogger(__name__)

LONGEST_NEWS_SUMMARY = 155  # tokens
LOADERS: dict[str, Any] = {"summaries": load_summaries, "comparisons": load_comparisons}


@dataclass
class Context:
    recipe: Recipe
    stages: dict[str, Stage]
    folder: RunFolder
    _loaded: dict[tuple[str, str], tuple[Dataset, DataReport]] = field(default_factory=dict)
    _chosen: dict[tuple[str, str, str], tuple[Dataset, dict[str, Any]]] = field(default_factory=dict)
    _backbone: Backbone | None = None
    _frozen_dtype: torch.dtype = torch.float32

    @cached_property
    def tokenizer(self) -> Any:
        """One for the whole run, so that a post has the same tokens in every stage."""
        given = [name for name in ("sft", "ppo", "dpo", "reward") if self.stages[name].source]
        if self.recipe.model is not None and "sft" not in given:
            tokenizer = load_tokenizer(self.recipe.model, self.recipe.revision)
        else:
            tokenizer = load_tokenizer(*self.location(given[0]))
        if tokenizer.eos_token_id is None:
            raise UserError(f"The tokenizer of '{tokenizer.name_or_path}' has no EOS token, so nothing could end.")
        return tokenizer

    def location(self, stage: str) -> tuple[str, str | None]:
        """Where a stage's model is, and its revision."""
        source = self.stages[stage].source
        return (source, self.stages[stage].values.get("revision")) if source else (str(self.folder.path / stage), None)

    def has_model(self, stage: str) -> bool:
        return self.stages[stage].source is not None or self.folder.figures(stage) is not None

    @contextmanager
    def working_on(self, stage: Stage) -> Iterator[None]:
        """A stage's models share one backbone, in its precision. An engine alters it, so none outlives its stage."""
        config = self.stages["sft"].config if stage.name == "eval" else stage.config
        self._frozen_dtype = half_precision(config) or torch.float32
        set_seed(config.seed)  # new heads and adapters are drawn on loading
        try:
            yield
        finally:
            self.release_models()

    def release_models(self) -> None:
        self._backbone = None
        release_memory()

    def base_policy(self) -> Any:
        assert self.recipe.model is not None
        return self.policy_in(self.recipe.model, self.recipe.revision)

    def policy(self, stage: str) -> Any:
        return self.policy_in(*self.location(stage))

    def policy_in(self, source: str, revision: str | None = None) -> Any:
        if self.recipe.lora is None:
            return merged(load_policy(source, revision))
        return self._shared(source, revision).policy(source, revision)

    def new_reward_model(self) -> Any:
        if self.recipe.lora is None:
            return merged(load_reward_model(*self.location("sft"), new_head=True))
        return self._shared(*self.location("sft")).reward_model(*self.location("sft"), new_head=True)

    def _shared(self, source: str, revision: str | None) -> Backbone:
        """That of the run's SFT model, or in a run without one, that of `source`."""
        assert self.recipe.lora is not None
        if self._backbone is None:
            if self.stages["sft"].source:
                source, revision = self.location("sft")
            elif self.recipe.model is not None:
                source, revision = self.recipe.model, self.recipe.revision
            self._backbone = Backbone(source, revision, lora=self.recipe.lora.peft_config(), **self._frozen_options)
        return self._backbone

    @property
    def _frozen_options(self) -> dict[str, Any]:
        return {"quantization": self.recipe.quantization, "dtype": self._frozen_dtype}

    def reward_model(self, beside_policy: bool = False) -> Any:
        if self.recipe.lora is None:
            model = load_reward_model(*self.location("reward"))
        elif beside_policy or not self.stages["reward"].source:
            model = self._shared(*self.location("sft")).reward_model(*self.location("reward"))
        else:
            model = load_reward_model(*self.location("reward"), **self._frozen_options)
        # A `from` model is never written to, so what the run has decided about it is applied on each load.
        if self.stages["reward"].source and not self.stages["reward"].config.score_at_eos:
            follow_transformers_scoring(model, self.tokenizer.eos_token_id)
        figures = self.folder.figures("reward") or {}
        if SCORE_OFFSET in figures and not hasattr(model.config, SCORE_OFFSET):
            setattr(model.config, SCORE_OFFSET, figures[SCORE_OFFSET])
        return model

    def critic(self) -> Any:
        """The one that this run's PPO trained, if there is one and transformers has a class for it."""
        folder = self.folder.path / "ppo" / CRITIC_FOLDER
        if self.stages["ppo"].source or not folder.is_dir():
            return None
        if self.recipe.lora is None:
            is_loadable = type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            return load_reward_model(str(folder)) if is_loadable else None
        return self._shared(*self.location("sft")).reward_model(str(folder))

    def save_rows(self, name: str, rows: list[dict[str, Any]]) -> None:
        """As one of the eval stage's files."""
        if PartialState().is_main_process:
            write_rows(self.folder.path / f"eval/{name}.jsonl", rows)

    def _load(self, source: str, split: str) -> tuple[Dataset, DataReport]:
        if (source, split) not in self._loaded:
            data = self.recipe.data
            if split == NEWS_SPLIT:
                room = self.tokenizer.model_max_length - (data.max_comparison_length or LONGEST_NEWS_SUMMARY)
                limit = min(self.stages["eval"].config.cnndm_query_length, max(room, data.max_query_length))
                data = replace(data, max_query_length=limit)
            self._loaded[source, split] = LOADERS[source](data, self.tokenizer, split)
            logger.info("%s", self._loaded[source, split][1])
        return self._loaded[source, split]

    def warn_of_shared_posts(self) -> None:
        """Among the splits that have been read. The summaries' posts can leak into the comparisons', and back."""
        posts = {key: set(map(hash, dataset["prompt"])) for key, (dataset, _) in self._loaded.items()}
        for ((held, split), unseen), ((trained, other), seen) in product(posts.items(), repeat=2):
            if other == "train" != split and (shared := len(unseen & seen)):
                logger.warning(
                    "%d of the %d posts in the %s %s are also in the training %s, so figures on them may flatter.",
                    *(shared, len(unseen), split, held, trained),
                )

    def rows(self, stage: Stage, source: str, split: str) -> tuple[Dataset, dict[str, Any]]:
        """The rows that a stage uses, and an account of those it does not."""
        if (stage.name, source, split) not in self._chosen:
            self._chosen[stage.name, source, split] = self._choose_rows(stage, source, split)
        return self._chosen[stage.name, source, split]

    def _choose_rows(self, stage: Stage, source: str, split: str) -> tuple[Dataset, dict[str, Any]]:
        dataset, report = self._load(source, split)
        if source == "summaries" and stage.name != "ppo" and (unread := self.recipe.data.reward_keys):
            dataset = dataset.remove_columns(unread)
        limit = stage.values.get("max_train_rows" if split == "train" else "max_eval_rows")
        fitting = _within_length(dataset, stage.values.get("max_length"))
        if len(fitting) == 0:
            raise UserError(f"No row of {report.source} ({split}) fits in `{stage.name}.max_length`. Raise it.")
        used = _subset(fitting, limit, self.recipe.seed)
        counts = {"over_max_length": len(dataset) - len(fitting), "used": len(used)}
        if len(used) < len(dataset):
            share, over = f"{len(used):,} of {len(dataset):,} {split} {source}", counts["over_max_length"]
            logger.info("%s uses %s%s.", stage.name, share, f"; {over:,} exceed its `max_length`" if over else "")
        return used, report.to_dict() | counts


def _within_length(dataset: Dataset, max_length: int | None) -> Dataset:
    """Drop long rows whole. The trainers would cut them, and a cut row has lost its EOS."""
    if max_length is None:
        return dataset
    sides = [name for name in ("completion_ids", "chosen_ids", "rejected_ids") if name in dataset.column_names]

    def fits(prompt: list[int], *completions: list[int]) -> bool:
        return len(prompt) + max(map(len, completions)) <= max_length

    return dataset.filter(fits, input_columns=["prompt_ids", *sides])


def _subset(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    """A random subset, post by post, so that a post keeps its pairs."""
    if limit is None or limit >= len(dataset):
        return dataset
    groups = rows_by_prompt(dataset)
    random.Random(seed).shuffle(groups)
    return dataset.select(sorted([row for group in groups for row in group][:limit]))
