"""A judge, trained on comparisons. `trained:FOLDER` then names it wherever a judge goes."""

import copy
import logging
from typing import ClassVar

from datasets import Dataset

from trl_tldr.data.loading import read_comparisons
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.scorers import TrainedJudge
from trl_tldr.models.classifier import PairFormat
from trl_tldr.models.inspection import positions_of
from trl_tldr.pipeline.context.choosing import chooses_on_training_rows, held_out
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.pair_sources import at_most
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.base import Need
from trl_tldr.pipeline.stages.judging import check_against_people
from trl_tldr.pipeline.stages.trained import TrainedStage
from trl_tldr.records import Metrics, Row
from trl_tldr.report.audit_texts import report_card_text
from trl_tldr.trainers.judge import JudgeConfig, judge_rows, judge_trainer

logger = logging.getLogger(__name__)


class JudgeStage(TrainedStage):
    """Without a `start` it begins from the recipe's `model`, and so shares no training with the reward model."""

    CONFIG, DATA, METRICS = JudgeConfig, "comparisons", ("loss", "accuracy", "margin")
    KEYS: ClassVar = {key: kind for key, kind in TrainedStage.KEYS.items() if key not in ("from", "revision")}
    DEFAULTS: ClassVar = {"record_margins": False, "group_by_prompt": True}

    def training_needs(self) -> list[Need]:
        return [Need("start", self.start, ("policy", "reward model"))] if self.values.get("start") else []

    def check(self, context: Context) -> None:
        self.require_start()
        self._votes()

    def longest_text(self, context: Context) -> int:
        return self.config.max_length or 0

    def _votes(self) -> tuple[list[Row], list[Row], Metrics]:
        """Those to train on, and the validation votes on other prompts."""
        (train, trained), (held, read) = (
            read_comparisons(self.recipe.data, split, with_ties=True) for split in ("train", "validation")
        )
        seen = {vote["prompt"] for vote in train}
        data_stats = {"train": trained.to_dict(), "validation": read.to_dict()}
        if not (unseen := [vote for vote in held if vote["prompt"] not in seen]):
            raise UserError(f"All validation prompts of {read.source} are also in the training data. Give others.")
        data_stats["validation"]["posts_in_training"] = len(seen.intersection(vote["prompt"] for vote in held))
        limits = self.values.get("max_train_rows"), self.values.get("max_eval_rows")
        return at_most(train, limits[0], self.recipe.seed), at_most(unseen, limits[1], self.recipe.seed), data_stats

    def train(self, context: Context) -> Metrics:
        train, validation, data = self._votes()
        watched = validation
        if chooses_on_training_rows(self):
            held = held_out(self, [vote["prompt"] for vote in train])
            watched = [vote for vote in train if vote["prompt"] in held]
            train = [vote for vote in train if vote["prompt"] not in held]
            data["train"]["held_out_prompts"] = len(held)
        model = context.new_reward_model(self.start if self.needs else None)
        tokenizer, limit = copy.deepcopy(context.tokenizer), min(positions_of(model), self.config.max_length or 1e9)
        layout = PairFormat(tokenizer, work.longest_prompt(self.recipe), any(v["winner"] == "tie" for v in train))
        labelled = [vote for vote in watched if layout.has_ties or vote["winner"] != "tie"]
        inputs = {"args": self.config, "processing_class": tokenizer, "callbacks": self.callbacks(context)}
        for key, split, votes in (("train_dataset", "train", train), ("eval_dataset", "validation", labelled)):
            inputs[key] = _fitting(judge_rows(votes, layout), limit, split, data[split])
        with self.trainer(judge_trainer, model=model, layout=layout, **inputs) as trainer:
            metrics = self.fit(trainer, inputs)
        del model, trainer
        context.release_models()
        judge = TrainedJudge(self.config.output_dir, self.recipe.quantization)
        card = check_against_people(context, self, judge, validation)
        logger.info("%s", report_card_text(card))
        return metrics | {"card": card, "data": data}

    def workload(self, hardware: work.Hardware) -> work.Workload:
        rows = work.step_size(self.config, hardware)
        return work.Workload((work.SCORER,), (), rows, 2 * work.longest_pair(self.recipe))

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        tokens = costs.data.pair(self.config.group_by_prompt) + 2 * costs.data.response
        return work.examples(self, costs.data.pairs, hardware) * tokens * costs.train_body


def _fitting(rows: Dataset, limit: float, split: str, stats: Metrics) -> Dataset:
    """Counts in `stats` what it drops, and what has been shortened."""
    kept = rows.select([at for at, row in enumerate(rows) if row["prompt_length"] + len(row["chosen_ids"]) <= limit])
    if not len(kept):
        raise UserError(f"No {split} pair fits in {limit:,.0f} tokens. Lower `data.max_query_length`.")
    stats |= {"used": len(kept), "over_max_length": len(rows) - len(kept), "shortened": sum(kept["is_cut"])}
    text = "The judge's {0} pairs: kept {used:,}, shortened {shortened:,}, dropped as too long {over_max_length:,}."
    logger.info("%s", text.format(split, **stats))
    return kept


STAGE = JudgeStage
