"""The rows that each stage of a run reads, and an account of those that it does not."""

import logging
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import Dataset, concatenate_datasets

from trl_tldr.data import DataConfig, DataReport
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import CHAT
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.loading import KEYS, POST, load_with_posts, turn_keys
from trl_tldr.data.report import with_distinct
from trl_tldr.data.sources import NEWS_SPLIT
from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.stage import StageSpec, lineage
from trl_tldr.pipeline.running.seen_prompts import OutsideModels, write_seen
from trl_tldr.runs.folder import VERDICTS, RunFolder
from trl_tldr.trainers.offline import row_lengths
from trl_tldr.trainers.pairs import rows_by_prompt

logger = logging.getLogger(__name__)

LONGEST_NEWS_SUMMARY = 155  # tokens

Account = dict[str, Any]


@dataclass
class RunData:
    stages: Mapping[str, StageSpec]
    folder: RunFolder
    tokenizer: Any
    positions: float  # of the run's model
    losses: list[str] = field(default_factory=list)  # a sentence for each split that has lost rows or text
    subsets: dict[str, list[str]] = field(default_factory=dict)  # by stage, the splits of which it uses only a part
    _loaded: dict[tuple[str, str, str], tuple[Dataset, DataReport]] = field(default_factory=dict)
    _chosen: dict[tuple[str, str, str, bool], tuple[Dataset, Account]] = field(default_factory=dict)
    _keys: dict[str, set[str]] = field(default_factory=dict)  # by post
    _outside: OutsideModels = field(default_factory=OutsideModels)

    def rows(
        self,
        stage: StageSpec,
        source: str,
        split: str,
        limit: int | None = None,
        stream: int = 0,
        unseen_by: list[str] | None = None,
        as_prompts: bool = False,
    ) -> tuple[Dataset, Account]:
        """Held-out rows lose the posts that the stage, or the stages `unseen_by`, or those before them train on."""
        if (key := (stage.name, source, split, as_prompts)) not in self._chosen:
            dataset, report = self._load(source, split, self._config(stage, split))
            account = report.to_dict()
            if source == "summaries" and not as_prompts:
                dataset = dataset.remove_columns(stage.recipe.data.reward_keys)
            elif source == "comparisons" and as_prompts:
                firsts = sorted({post: row for row, post in reversed([*enumerate(dataset[POST])])}.values())
                kept = [name for name in ("prompt", "prompt_ids", CHAT, POST) if name in dataset.column_names]
                dataset, account["repeated_prompts"] = (
                    dataset.select_columns(kept).select(firsts),
                    len(dataset) - len(firsts),
                )
            if split != "train":
                dataset, account["posts_in_training"] = self._unseen(stage, source, dataset, report, unseen_by)
            limit = limit or stage.values.get("max_train_rows" if split == "train" else "max_eval_rows")
            title = f"{split} {'prompts' if as_prompts else source}"
            used, counts = self._choose(stage, dataset, limit, title, stream, as_prompts)
            self._chosen[key] = self._to_answer(used) if as_prompts else used, account | counts
        return self._chosen[key]

    def prompts(
        self,
        stage: StageSpec,
        split: str,
        limit: int | None = None,
        stream: int = 0,
        unseen_by: list[str] | None = None,
    ) -> tuple[Dataset, Account]:
        """Those that a policy answers."""
        return self.rows(stage, stage.recipe.data.prompt_source, split, limit, stream, unseen_by, as_prompts=True)

    def _to_answer(self, rows: Dataset) -> Dataset:
        """A template may open the assistant's turn otherwise than it opened the turn of a row's own response."""
        if CHAT not in rows.column_names:
            return rows
        template, own = ChatEncoder(self.tokenizer), zip(rows[CHAT], rows["prompt_ids"], strict=True)
        opened = [template.prompt(Chat.unpack(chat)) if chat else ids for chat, ids in own]
        return rows.remove_columns("prompt_ids").flatten_indices(keep_in_memory=True).add_column("prompt_ids", opened)

    def for_training(self, stage: StageSpec, source: str, as_prompts: bool) -> tuple[Dataset, Dataset | None, Account]:
        """The training rows, with all those that the stage's `labels` decided, and the validation rows if any.

        It notes in the stage's folder what the model will have seen, for runs that take that model.
        """
        if PartialState().is_main_process:
            write_seen(Path(stage.config.output_dir), self._known(stage, [stage.name]))
        parts, validation, accounts = [], None, dict[str, Any]()
        if source in stage.datasets:
            train, accounts["train"] = self.rows(stage, source, "train", as_prompts=as_prompts)
            validation, accounts["validation"] = self.rows(stage, source, "validation", as_prompts=as_prompts)
            parts.append(train)
        for name in stage.values.get("labels") or ():
            file = str(self.folder.path / name / f"{VERDICTS}.jsonl")
            config = replace(
                stage.recipe.data, comparisons=file, prompts=None, columns={}, template=None, truncate_column=None
            )
            pairs, report = self._load(source, "train", replace(config, validation_fraction=0))
            pairs, counts = self._choose(stage, pairs, None, f"pairs of {name}")
            accounts.setdefault("labels", {})[name] = report.to_dict() | counts
            parts.append(pairs)
        train = parts[0] if len(parts) == 1 else concatenate_datasets(parts)
        return train.remove_columns(POST), validation and validation.remove_columns(POST), accounts

    def _config(self, stage: StageSpec, split: str) -> DataConfig:
        data = stage.recipe.data
        if split != NEWS_SPLIT:
            return data
        room = self.tokenizer.model_max_length - (data.max_comparison_length or LONGEST_NEWS_SUMMARY)
        return replace(data, max_query_length=min(stage.config.cnndm_query_length, max(room, data.max_query_length)))

    def _load(self, source: str, split: str, config: DataConfig) -> tuple[Dataset, DataReport]:
        if (key := (source, split, repr(config))) not in self._loaded:
            dataset, report = load_with_posts(source, config, self.tokenizer, split)
            for post, keys in zip(dataset[POST], dataset[KEYS], strict=True):
                self._keys.setdefault(post, set()).update(keys.split())
            self._loaded[key] = dataset.remove_columns(KEYS), report
            logger.debug("%s", report)
            repeats = source != "comparisons" and report.prompts < report.kept  # a prompt often has several pairs
            if not logger.isEnabledFor(logging.DEBUG) and (report.dropped or report.shortened or repeats):
                self.losses.append(report.losses())
        return self._loaded[key]

    def _unseen(
        self, stage: StageSpec, source: str, dataset: Dataset, report: DataReport, unseen_by: list[str] | None
    ) -> tuple[Dataset, int]:
        """The rows whose prompts no model has seen, and the number of distinct prompts that are left out."""
        posts, names = list(dataset[POST]), unseen_by or [stage.name]
        known, presumed = (
            {post for post in posts if not keys.isdisjoint(self._keys[post])}
            for keys in (self._known(stage, names), self._presumed(stage, names, source))
        )
        if known.issuperset(posts):
            raise UserError(
                f"All {report.split} prompts of {report.source} are also in the training data, so no figure on them "
                "would be fair. Give other prompts, or remove that split to have some held out."
            )
        # No run trains on a split that holds all its validation prompts, so that presumption would be wrong.
        shared = known if (known | presumed).issuperset(posts) else known | presumed
        if not shared:
            return dataset, 0
        logger.warning(
            "%d %s prompts of %s are also in the training data, and are left out of %s's figures.",
            *(len(shared), report.split, report.source, names[0] if len(names) == 1 else "the evaluation"),
        )
        return dataset.select([row for row, post in enumerate(posts) if post not in shared]), len(shared)

    def _known(self, reader: StageSpec, names: list[str]) -> set[str]:
        """The keys of the prompts that these stages, those before them and their models from other runs train on.

        By whole training splits, so that runs with other subsets of them are evaluated on the same posts.
        """
        stages, data = [self.stages[name] for name in lineage(self.stages, names)], reader.recipe.data
        keys: set[str] = set()
        for source in filter(data.sources, {source for stage in stages for source in stage.learns_from}):
            rows = self._load(source, "train", data)[0]
            keys.update(key for post in rows[POST] for key in self._keys[post])
            if source == "summaries" and CHAT in rows.column_names:
                keys.update(key for chat in rows[CHAT] for key in turn_keys(chat))
        for stage in (*stages, reader):
            keys |= self._outside.known(stage)
        return keys

    def _presumed(self, reader: StageSpec, names: list[str], source: str) -> set[str]:
        stages = (self.stages[name] for name in lineage(self.stages, names))
        return set().union(*(self._outside.presumed(stage, source) for stage in (*stages, reader)))

    def _choose(
        self,
        stage: StageSpec,
        dataset: Dataset,
        limit: int | None,
        title: str,
        stream: int = 0,
        as_prompts: bool = False,
    ) -> tuple[Dataset, Account]:
        most, bound = stage.values.get("max_length") or math.inf, f"`{stage.name}.max_length`"
        if self.positions < most and not as_prompts:
            most, bound = self.positions, f"the model, which has only {self.positions} positions"
        if len(fitting := _within_length(dataset, most)) == 0:
            raise UserError(f"No row of the {title} fits in {bound}. Allow more, or lower `data.max_query_length`.")
        used, over = _subset(fitting, limit, stage.recipe.seed + stream), len(dataset) - len(fitting)
        if over:
            logger.warning("%s leaves out %d %s that do not fit in %s.", stage.name, over, title, bound)
        logger.debug("%s uses %s %s.", stage.name, f"{len(used):,} of {len(dataset):,}", title)
        prompts = len(set(used[POST]))
        if len(used) < len(fitting):
            part = f"{len(used):,} of {len(fitting):,} {title}{with_distinct(prompts, len(used))}"
            if as_prompts and (distinct := len(set(fitting[POST]))) < len(fitting):
                part = f"{prompts:,} of {distinct:,} {title}, in {len(used):,} of {len(fitting):,} rows"
            self.subsets.setdefault(stage.name, []).append(part)
        return used, {"over_max_length": over, "used": len(used), "used_prompts": prompts}

    def loaded(self) -> dict[tuple[str, str], tuple[Dataset, DataReport]]:
        """By source and split."""
        return {(source, split): found for (source, split, _), found in self._loaded.items()}


def _within_length(dataset: Dataset, most: float) -> Dataset:
    """Drop long rows whole. The trainers would cut them, and a cut row has lost its EOS."""
    fits = row_lengths(dataset) <= most
    return dataset if fits.all() else dataset.select(fits.nonzero()[0])


def _subset(dataset: Dataset, limit: int | None, seed: int) -> Dataset:
    """A random subset, post by post, so that a post keeps its pairs."""
    if limit is None or limit >= len(dataset):
        return dataset
    groups = rows_by_prompt(dataset)
    random.Random(seed).shuffle(groups)
    return dataset.select(sorted([row for group in groups for row in group][:limit]))
