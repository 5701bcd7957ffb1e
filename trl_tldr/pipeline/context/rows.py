"""The rows that each stage of a run reads, and counts of those that it does not."""

import logging
import math
import random
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate import PartialState
from datasets import Dataset, concatenate_datasets

from trl_tldr.data import DataConfig, DataReport
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import CHAT, REPLY
from trl_tldr.data.config import JUDGED_SOURCES, PAPER_QUERY_LENGTH
from trl_tldr.data.loading import KEYS, PROMPT_ID, load_with_keys, turn_keys
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.data.report import with_distinct
from trl_tldr.data.sources import NEWS_SPLIT, TEST
from trl_tldr.errors import UserError
from trl_tldr.pipeline.context.choosing import chooses_on_training_rows, held_out
from trl_tldr.pipeline.context.seen_prompts import OutsideModels, write_seen
from trl_tldr.pipeline.recipe.stage import StageSpec, lineage
from trl_tldr.rewards.named import NamedFunction, named_function
from trl_tldr.runs.folder import VERDICTS, RunFolder
from trl_tldr.trainers.offline import row_lengths
from trl_tldr.trainers.pairs import rows_by_prompt

logger = logging.getLogger(__name__)

LONGEST_NEWS_SUMMARY = 155  # tokens

DataStats = dict[str, Any]


@dataclass
class RunData:
    stages: Mapping[str, StageSpec]
    folder: RunFolder
    tokenizer: Any
    positions: float  # of the run's model
    drop_warnings: list[str] = field(default_factory=list)  # a sentence for each split that has lost rows or text
    subsets: dict[str, list[str]] = field(default_factory=dict)  # by stage, the splits of which it uses only a part
    _loaded: dict[tuple[str, str, str], tuple[Dataset, DataReport]] = field(default_factory=dict)
    _chosen: dict[tuple[str, str, str, int | None, bool], tuple[Dataset, DataStats]] = field(default_factory=dict)
    _keys: dict[str, set[str]] = field(default_factory=dict)  # by a prompt's hash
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
    ) -> tuple[Dataset, DataStats]:
        """Held-out rows lose the prompts that the stage, or the stages `unseen_by`, or those before them train on.

        A stage that keeps its best checkpoint takes its validation rows out of the training split.
        """
        if (key := (stage.name, source, split, limit, as_prompts)) not in self._chosen:
            is_divided = chooses_on_training_rows(stage) and source in stage.learns_from
            read = "train" if is_divided else split
            dataset, report = self._load(source, read, self._config(stage, read))
            data_stats = report.to_dict()
            if source == "completions" and not as_prompts:
                dataset = dataset.remove_columns(stage.recipe.data.reward_keys)
            elif source in JUDGED_SOURCES and as_prompts:
                pairs, dataset = dataset, _distinct_prompts(dataset)
                data_stats["repeated_prompts"] = len(pairs) - len(dataset)
            if read != "train":
                dataset, data_stats["posts_in_training"] = self._unseen(stage, source, dataset, report, unseen_by)
            elif stage.kind.is_online and len(others := self._not_demonstrated(stage, dataset)) < len(dataset):
                data_stats["demonstrated"], dataset = len(dataset) - len(others), others
                logger.info("%s leaves out the %d rows that SFT demonstrates.", stage.name, data_stats["demonstrated"])
            if is_divided:
                prompts = list(dataset[PROMPT_ID])
                held = held_out(stage, prompts)
                dataset = dataset.select([row for row, one in enumerate(prompts) if (one in held) != (split == read)])
                data_stats["held_out_prompts"] = len(held)
                if split == read:
                    logger.info("%s holds out %d training prompts, to choose its checkpoint.", stage.name, len(held))
            limit = limit or stage.values.get("max_train_rows" if split == "train" else "max_eval_rows")
            title = f"{split} {'prompts' if as_prompts else source}"
            used, counts = self._choose(stage, dataset, limit, title, stream, as_prompts)
            if as_prompts:
                used = self._to_answer(used, stage, split)
            self._chosen[key] = used, data_stats | counts
        return self._chosen[key]

    def prompts(
        self,
        stage: StageSpec,
        split: str,
        limit: int | None = None,
        stream: int = 0,
        unseen_by: list[str] | None = None,
    ) -> tuple[Dataset, DataStats]:
        """Those that a policy answers. The split `TEST` is the stage's own `prompts`."""
        source = "prompts" if split == TEST else stage.recipe.data.prompt_source
        return self.rows(stage, source, split, limit, stream, unseen_by, as_prompts=True)

    def _to_answer(self, rows: Dataset, stage: StageSpec, split: str) -> Dataset:
        """A template may open the assistant's turn otherwise than it opened the turn of a row's own response."""
        if CHAT not in rows.column_names:
            return rows
        has_no_length = stage.recipe.response_length is None and all(rows[CHAT])
        if has_no_length and split == TEST and "response_length" not in stage.values:
            raise UserError(f"`{stage.name}.prompts` are conversations. Set `{stage.name}.response_length` for them.")
        if has_no_length and split != TEST:  # as when the Hub fails for a moment
            raise UserError(
                "The prompts are conversations, but they could not be read when the length of a response was chosen. "
                "Run this again, or set `ppo.response_length`."
            )
        encoder = PromptEncoder(self.tokenizer)
        chats_and_ids = zip(rows[CHAT], rows["prompt_ids"], strict=True)
        opened = [encoder.encode(Chat.unpack(chat)) if chat else ids for chat, ids in chats_and_ids]
        replaced = [name for name in ("prompt_ids", REPLY) if name in rows.column_names]
        return rows.remove_columns(replaced).flatten_indices(keep_in_memory=True).add_column("prompt_ids", opened)

    def for_training(
        self, stage: StageSpec, source: str, as_prompts: bool
    ) -> tuple[Dataset, Dataset | None, DataStats]:
        """The training rows, with all those that the stage's `labels` decided, and the validation rows if any.

        It notes in the stage's folder what the model will have seen, for runs that take that model.
        """
        if PartialState().is_main_process:
            write_seen(Path(stage.config.output_dir), self._known(stage, [stage.name]))
        parts, validation, data_stats = [], None, dict[str, Any]()
        if source in stage.datasets:
            train, data_stats["train"] = self.rows(stage, source, "train", as_prompts=as_prompts)
            validation, data_stats["validation"] = self.rows(stage, source, "validation", as_prompts=as_prompts)
            parts.append(train)
        for name in stage.values.get("labels") or ():
            pairs, account = self.from_file(
                stage, source, self.folder.path / name / f"{VERDICTS}.jsonl", f"pairs of {name}"
            )
            if validation is not None and chooses_on_training_rows(stage):
                pairs, account["on_held_out_prompts"] = self._without_prompts_of(validation, pairs)
            data_stats.setdefault("labels", {})[name] = account
            parts.append(pairs)
        train = parts[0] if len(parts) == 1 else concatenate_datasets(parts)
        return train.remove_columns(PROMPT_ID), validation and validation.remove_columns(PROMPT_ID), data_stats

    def _without_prompts_of(self, held: Dataset, rows: Dataset) -> tuple[Dataset, int]:
        """The rows on other prompts, and the number of the rest."""
        prompts = list(rows[PROMPT_ID])
        shared = self._among(prompts, {key for prompt in held[PROMPT_ID] for key in self._keys[prompt]})
        kept = [row for row, prompt in enumerate(prompts) if prompt not in shared]
        if shared:
            logger.info("%d labelled rows are left out, as their prompts choose the checkpoint.", len(rows) - len(kept))
        return rows.select(kept), len(rows) - len(kept)

    def from_file(self, stage: StageSpec, source: str, file: Path, title: str) -> tuple[Dataset, DataStats]:
        """Rows that the run has made itself, which have their prompts in one piece."""
        cut = stage.recipe.data.truncate_column and "prompt"
        own: dict[str, Any] = {
            source: str(file),
            "prompts": None,
            "columns": {},
            "template": None,
            "reward_columns": [],
        }
        config = replace(stage.recipe.data, **own, truncate_column=cut, validation_fraction=0, augment=None)
        rows, report = self._load(source, "train", config)
        rows, counts = self._choose(stage, rows, None, title)
        return rows, report.to_dict() | counts

    def _not_demonstrated(self, stage: StageSpec, prompts: Dataset) -> Dataset:
        """Those whose responses SFT has not shown to the policy that this stage starts from, if there are any."""
        earlier = (self.stages[name] for name in lineage(self.stages, [stage.start]))
        shown = {
            prompt
            for one in earlier
            if one.values.get("demonstrate")
            for prompt in self.prompts(one, "train")[0][PROMPT_ID]
        }
        others = [row for row, prompt in enumerate(prompts[PROMPT_ID]) if prompt not in shown] if shown else []
        return prompts.select(others) if others else prompts

    def _config(self, stage: StageSpec, split: str) -> DataConfig:
        data = stage.recipe.data
        if split == TEST:
            return replace(data, prompts=stage.config.prompts, reward_columns=[])
        if split != NEWS_SPLIT:
            return data
        room = self.tokenizer.model_max_length - (data.max_comparison_length or LONGEST_NEWS_SUMMARY)
        usual = data.max_query_length or PAPER_QUERY_LENGTH
        return replace(data, max_query_length=min(stage.config.cnndm_query_length, max(room, usual)))

    def _load(self, source: str, split: str, config: DataConfig) -> tuple[Dataset, DataReport]:
        if (key := (source, split, repr(config))) not in self._loaded:
            function = augment_of(config)
            with function.scope() if function else nullcontext():
                dataset, report = load_with_keys(source, config, self.tokenizer, split, function and function.function)
            for prompt, keys in zip(dataset[PROMPT_ID], dataset[KEYS], strict=True):
                self._keys.setdefault(prompt, set()).update(keys.split())
            self._loaded[key] = dataset.remove_columns(KEYS), report
            logger.debug("%s", report)
            repeats = source not in JUDGED_SOURCES and report.prompts < report.kept  # there a prompt has several rows
            if not logger.isEnabledFor(logging.DEBUG) and (report.dropped or report.shortened or repeats):
                self.drop_warnings.append(report.drop_warning())
        return self._loaded[key]

    def _unseen(
        self, stage: StageSpec, source: str, dataset: Dataset, report: DataReport, unseen_by: list[str] | None
    ) -> tuple[Dataset, int]:
        """The rows whose prompts no model has seen, and the number of distinct prompts that are left out."""
        prompts, names = list(dataset[PROMPT_ID]), unseen_by or [stage.name]
        known = self._among(prompts, self._known(stage, names))
        presumed = self._among(prompts, self._presumed(stage, names, source))
        if known.issuperset(prompts):
            raise UserError(
                f"All {report.split} prompts of {report.source} are also in the training data, so no figure on them "
                "would be fair. Give other prompts, or remove that split to have some held out."
            )
        # No run trains on a split that holds all its validation prompts, so that presumption would be wrong.
        shared = known if (known | presumed).issuperset(prompts) else known | presumed
        if not shared:
            return dataset, 0
        logger.warning(
            "%d %s prompts of %s are also in the training data, and are left out of %s's figures.",
            *(len(shared), report.split, report.source, names[0] if len(names) == 1 else "the evaluation"),
        )
        return dataset.select([row for row, prompt in enumerate(prompts) if prompt not in shared]), len(shared)

    def _among(self, prompts: list[str], keys: set[str]) -> set[str]:
        """Of these hashes, those whose prompts have one of the `keys`."""
        return {prompt for prompt in prompts if not keys.isdisjoint(self._keys[prompt])}

    def _known(self, reader: StageSpec, names: list[str]) -> set[str]:
        """The keys of the prompts that these stages, those before them and their models from other runs train on.

        By whole training splits, so that runs with other subsets of them are evaluated on the same prompts.
        """
        stages, data = [self.stages[name] for name in lineage(self.stages, names)], reader.recipe.data
        keys: set[str] = set()
        for source in filter(data.sources, {source for stage in stages for source in stage.learns_from}):
            rows = self._load(source, "train", data)[0]
            keys.update(key for prompt in rows[PROMPT_ID] for key in self._keys[prompt])
            if source == "completions" and CHAT in rows.column_names:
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
    ) -> tuple[Dataset, DataStats]:
        most, bound = stage.values.get("max_length") or math.inf, f"`{stage.name}.max_length`"
        if self.positions < most and not as_prompts:
            most, bound = self.positions, f"the model, which has only {self.positions} positions"
        fitting = _within_length(dataset, most)
        if as_prompts and stage.recipe.data.max_query_length is None:
            fitting, bound = self._leaving_room(stage, fitting)
        if len(fitting) == 0:
            raise UserError(f"No row of the {title} fits in {bound}. Allow more, or lower `data.max_query_length`.")
        is_augmented = as_prompts and stage.recipe.data.augment is not None
        used, over = _subset(fitting, limit, stage.recipe.seed + stream, is_augmented), len(dataset) - len(fitting)
        if over:
            logger.warning("%s leaves out %d %s that do not fit in %s.", stage.name, over, title, bound)
        logger.debug("%s uses %s %s.", stage.name, f"{len(used):,} of {len(dataset):,}", title)
        prompts = len(set(used[PROMPT_ID]))
        if len(used) < len(fitting):
            part = f"{len(used):,} of {len(fitting):,} {title}{with_distinct(prompts, len(used))}"
            if as_prompts and (distinct := len(set(fitting[PROMPT_ID]))) < len(fitting):
                part = f"{prompts:,} of {distinct:,} {title}, in {len(used):,} of {len(fitting):,} rows"
            self.subsets.setdefault(stage.name, []).append(part)
        return used, {"over_max_length": over, "used": len(used), "used_prompts": prompts}

    def _leaving_room(self, stage: StageSpec, rows: Dataset) -> tuple[Dataset, str]:
        """The prompts after which the model has positions left for a whole response, and the name of that limit."""
        response = getattr(stage.config, "response_length", None) or stage.recipe.response_length or 0
        fits = row_lengths(rows.select_columns("prompt_ids")) + response <= self.positions
        bound = f"the model's {self.positions} positions with a response of {response} tokens"
        return rows if fits.all() else rows.select(fits.nonzero()[0]), bound

    def loaded(self) -> dict[tuple[str, str], tuple[Dataset, DataReport]]:
        """By source and split."""
        return {(source, split): found for (source, split, _), found in self._loaded.items()}


def augment_of(config: DataConfig) -> NamedFunction | None:
    if config.augment is None:
        return None
    if (function := named_function(config.augment, "data.augment")) is None:
        raise UserError(f"`data.augment` is {config.augment!r}, but must name a function, as in 'rows.py:reword'.")
    return function


def _distinct_prompts(pairs: Dataset) -> Dataset:
    """The first row of each, without its completions."""
    first_rows: dict[str, int] = {}
    for row, prompt in enumerate(pairs[PROMPT_ID]):
        first_rows.setdefault(prompt, row)
    columns = [name for name in ("prompt", "prompt_ids", CHAT, PROMPT_ID) if name in pairs.column_names]
    return pairs.select_columns(columns).select(list(first_rows.values()))


def _within_length(dataset: Dataset, most: float) -> Dataset:
    """Drop long rows whole. The trainers would cut them, and a cut row has lost its EOS."""
    fits = row_lengths(dataset) <= most
    return dataset if fits.all() else dataset.select(fits.nonzero()[0])


def _subset(dataset: Dataset, limit: int | None, seed: int, is_augmented: bool) -> Dataset:
    """A random subset, prompt by prompt, so that a prompt keeps its pairs, or the rows that were made from it."""
    if limit is None or limit >= len(dataset):
        return dataset
    groups = rows_by_prompt(Dataset.from_dict({"prompt": list(dataset[PROMPT_ID])}) if is_augmented else dataset)
    random.Random(seed).shuffle(groups)
    return dataset.select(sorted([row for group in groups for row in group][:limit]))
