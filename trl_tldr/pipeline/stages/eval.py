"""The evaluation: sample from each policy, measure, and save the rows behind every figure."""

import time
from typing import Any

from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import length_audit
from trl_tldr.audits.reward_model import padding_gap, predictors_in
from trl_tldr.data.loading import POST, has_news_split
from trl_tldr.data.sources import NEWS_SPLIT
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.figures import Row, accuracy, policy_figures, rouge
from trl_tldr.evaluation.generation import Answers, summary_rows
from trl_tldr.evaluation.judges.settings import listed
from trl_tldr.evaluation.token_views import outputs_by_token, padding_gaps, token_texts
from trl_tldr.kinds import DEFAULT_START, REFERENCES
from trl_tldr.models.devices import placed
from trl_tldr.models.inspection import bare
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.planning import work
from trl_tldr.pipeline.runs.context import Context
from trl_tldr.pipeline.runs.folder import row_files
from trl_tldr.pipeline.stages.base import Figures, Stage
from trl_tldr.pipeline.stages.curves import measure_optimization
from trl_tldr.pipeline.stages.judging import check_judge, judge_identities, judge_samples


class EvalStage(Stage):
    """It covers every model that the run has. Gains are over the SFT model, and scores by the first reward model."""

    CONFIG = EvalConfig

    def identities(self) -> dict[str, Any]:
        return judge_identities(self)

    def _sources(self, context: Context) -> list[str]:
        """The data on which the run's models can be evaluated, as far as the recipe names it."""
        kinds = [context.stages[name].kind for name in context.models()]
        wanted = {"summaries": any(kind.answers for kind in kinds), "comparisons": any(k.predictor for k in kinds)}
        return [source for source, is_wanted in wanted.items() if is_wanted and getattr(self.recipe.data, source)]

    def _splits(self, context: Context) -> dict[str, tuple[str, str]]:
        splits = {source: (source, "validation") for source in self._sources(context)}
        if "comparisons" in splits and self.config.cnndm_query_length and has_news_split(self.recipe.data):
            splits["cnndm"] = "comparisons", NEWS_SPLIT
        return splits

    def check(self, context: Context) -> None:
        config, sources = self.config, self._sources(context)
        if not sources:
            raise UserError(
                f"There is nothing to evaluate: {context.folder.path} has no model for which `data` is set."
            )
        if config.judges and "summaries" not in sources:
            raise UserError(
                f"`{self.name}.judge` compares a policy's summaries, so it needs a policy and `data.summaries`."
            )
        if config.gold and not (context.baseline() and context.models("reward model") and "summaries" in sources):
            raise UserError(f"`{self.name}.gold` needs the sft and reward models, and `data.summaries`.")
        if config.gold_stage not in (None, *context.models("reward model")[1:]):
            raise UserError(
                f"`{self.name}.gold` is {config.gold!r}, but must be a further stage of the kind reward that the run "
                "trains, or a judge: openai:MODEL, hf:MODEL or reward:PATH."
            )
        for judges in (config.judges, [] if config.gold_stage else listed(config.gold)):
            check_judge(judges, config, context.folder.path)
        self._rows(context)

    def _rows(self, context: Context) -> dict[str, tuple[Dataset, Figures]]:
        splits, models = self._splits(context), context.models()
        return {name: context.data.rows(self, *split, unseen_by=models) for name, split in splits.items()}

    def run(self, context: Context) -> Figures:
        config, baseline = self.config, context.baseline()
        figures: Figures = {"models": context.models(), "baseline": baseline, "policies": {}, "preferences": {}}
        if PartialState().is_main_process:  # an earlier evaluation's rows would pass for this one's
            for file in row_files(context.folder.path / self.name, context.folder.kinds()):
                file.unlink()
        splits = self._rows(context)
        figures["data"] = {name: account for name, (_, account) in splits.items()}
        samples: dict[str, list[Row]] = {}
        rows: dict[str, list[Row]] = {"pairs": [], "pool": []}
        if "summaries" in splits:
            samples, further = self._samples(context, posts := splits["summaries"][0])
            figures |= {"posts": len(posts), "temperature": config.temperature} | further
            for name, own in samples.items():
                context.save_rows(self, f"samples-{name}", rows.setdefault(f"samples-{name}", own))
                figures["policies"][name] = policy_figures(
                    own, None if name == baseline else samples.get(str(baseline))
                )
            if config.pool_size and baseline and context.models("reward model"):
                rows["pool"], figures["overoptimization"] = measure_optimization(context, self, posts)
        if "comparisons" in splits:
            rows["pairs"] = self._pair_rows(context, splits["comparisons"][0], "pairs")
            figures["preferences"], figures["pairs"] = _accuracies(rows["pairs"]), len(rows["pairs"])
        if "cnndm" in splits:
            figures["cnndm_preferences"] = _accuracies(self._pair_rows(context, splits["cnndm"][0], "pairs-cnndm"))
        figures["length"] = length_audit(rows, baseline=baseline)
        if config.judges:
            context.release_models()
            figures["judge"] = judge_samples(context, self, samples, rows["pool"])
        return figures

    def _samples(self, context: Context, posts: Dataset) -> tuple[dict[str, list[Row]], Figures]:
        """Each policy's rows, and the figures that only a loaded model gives."""
        answers, further = self._answers(context, posts)
        texts = list(posts)
        samples = {name: summary_rows(texts, own.sequences, context.tokenizer) for name, own in answers.items()}
        for name, rows in samples.items():
            for number, row in enumerate(rows):
                row |= {} if name == REFERENCES else rouge(row["reference"], row["summary"])
                row |= {"kl": kls[number]} if (kls := answers[name].kls) else {}

        everything = sum((own.sequences for own in answers.values()), Sequences([], []))  # a post is computed once
        every_row, cap = [row for rows in samples.values() for row in rows], self.config.max_tokens_per_pass
        for name in context.models("reward model"):
            model, posts_again = context.reward_model(name), texts * len(samples)
            scores = context.scores([model], None, posts_again, everything, cap, f"Scoring by {name}")
            for row, score in zip(every_row, scores, strict=True):
                row.setdefault("score", score)
                row.setdefault("rewards", {})[name] = score
        return samples, further | self._save_token_views(context, answers)

    def _answers(self, context: Context, posts: Dataset) -> tuple[dict[str, Answers], Figures]:
        answers = {REFERENCES: Answers(Sequences.of(posts["prompt_ids"], posts["completion_ids"]), None)}
        first, seconds = context.baseline(), {}
        baseline: Any = first and placed(context.policy(first), PartialState().device)
        for name in context.models("policy", "samples"):
            started = time.monotonic()
            if name == first:
                answers[name] = context.answers(baseline, posts, self.config, baseline, name)
            else:
                answers[name] = context.stages[name].answer(context, posts, self.config, baseline)
            seconds[name] = round(time.monotonic() - started, 1)
        return answers, {"sampling_seconds": seconds} | ({"parameters": _parameters(baseline)} if first else {})

    def _save_token_views(self, context: Context, answers: dict[str, Answers]) -> Figures:
        """For the first posts, the first reward model's and the last critic's output at each token."""
        count = min(self.config.shown_posts, len(answers[REFERENCES].sequences))
        shown = {name: own.sequences.select(range(count)) for name, own in answers.items()}
        views: list[Row] = [
            {"post": post, "policy": name, "tokens": token_texts(context.tokenizer, tokens)}
            for name, part in shown.items()
            for post, tokens in enumerate(part.completions)
        ]
        figures, joined = {}, sum(shown.values(), Sequences([], []))
        scorers = {"scores": map(context.reward_model, context.models("reward model"))}
        scorers["values"] = map(
            context.critic, (name for name in context.models("policy")[::-1] if context.stages[name].trains)
        )
        for key, candidates in scorers.items():
            if (scorer := next((model for model in candidates if model is not None), None)) is not None:
                scorer = placed(scorer, PartialState().device)
                outputs = outputs_by_token(scorer, joined, self.config.max_tokens_per_pass)
                views = [view | {key: own} for view, own in zip(views, outputs, strict=True)]
                if key == "scores":
                    figures["padding_gap"] = padding_gap(padding_gaps(scorer, shown[REFERENCES]))
        context.save_rows(self, "tokens", views)
        return figures

    def _pair_rows(self, context: Context, pairs: Dataset, file: str) -> list[Row]:
        """Saves them too. Each figure in a row is `[chosen, rejected]`."""
        sequences = Sequences.of([*pairs["prompt_ids"]] * 2, [*pairs["chosen_ids"], *pairs["rejected_ids"]])
        columns: dict[str, list[Any]] = {"tokens": sequences.lengths().tolist()}
        for name in context.models():
            if rewards := context.stages[name].rewards_for(context, sequences, self.config.max_tokens_per_pass):
                columns[name] = rewards
        posts = {post: number for number, post in enumerate(dict.fromkeys(pairs[POST]))}
        rows = list(pairs.remove_columns(["prompt_ids", "chosen_ids", "rejected_ids"]))
        for at, row in enumerate(rows):
            row |= {"post": posts[row.pop(POST)]} | {name: own[at :: len(rows)] for name, own in columns.items()}
        context.save_rows(self, file, rows)
        return rows

    def demand(self, hardware: work.Hardware) -> work.Demand:
        size = self.config.batch_size
        return work.Demand((), (work.POLICY, work.POLICY), size, self.config.response_length, sampled=(size, size))

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        """Each policy samples, each but the first is compared with it, and each predictor reads the pairs."""
        kinds = [self.recipe.kind_of(name) for name in dict.fromkeys([DEFAULT_START, *self.recipe.stages])]
        reads = 3 * sum(kind.makes == "policy" for kind in kinds) - 2
        scorers = sum(kind.makes == "reward model" for kind in kinds)
        implicit = 2 * sum(kind.answers and kind.predictor is not None for kind in kinds)
        posts, pairs = (min(rows, self.config.max_eval_rows or rows) for rows in work.VALIDATION_ROWS)
        post = (reads + scorers) * work.MEAN_POST * costs.body + reads * work.MEAN_SUMMARY * costs.head
        pair = (scorers + implicit) * work.GROUPED_PAIR * costs.body + implicit * 2 * work.MEAN_SUMMARY * costs.head
        return posts * post + pairs * pair


def _accuracies(rows: list[Row]) -> Figures:
    return {name: accuracy(rows, name) for name in predictors_in(rows)} | {"longer_wins": accuracy(rows, "tokens")}


def _parameters(policy: Any) -> int:
    return bare(policy).num_parameters() - sum(w.numel() for name, w in policy.named_parameters() if "lora_" in name)


STAGE = EvalStage
