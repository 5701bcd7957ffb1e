"""The evaluation: sample from each policy, measure, and save the rows behind every figure."""

import logging
import time
from itertools import chain
from typing import Any

from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import length_audit
from trl_tldr.audits.evaluation import counted_samples, pass_metrics, passable, sample_metrics
from trl_tldr.audits.metrics import rouge
from trl_tldr.audits.reward_model import preference_metrics
from trl_tldr.data.chat.layouts import CHAT, prompt_of
from trl_tldr.data.loading import PROMPT_ID, has_news_split
from trl_tldr.data.rankings import RANKING
from trl_tldr.data.references import encode_references
from trl_tldr.data.sources import NEWS_SPLIT, TEST
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.generation import Answers, saved_row
from trl_tldr.evaluation.judges.settings import NAMES, listed
from trl_tldr.fingerprints import Fingerprint
from trl_tldr.kinds import REFERENCES
from trl_tldr.models.devices import to_device
from trl_tldr.models.inspection import unwrap_model
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.dependencies import data_identity
from trl_tldr.pipeline.context.environments import environment_inputs, environment_settings, tools_of
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.base import check_stage
from trl_tldr.pipeline.stages.curves import draw_attempts, measure_optimization, pool_prompts
from trl_tldr.pipeline.stages.judging import check_judge, judge_samples, unanswered_text
from trl_tldr.pipeline.stages.measures import Measures
from trl_tldr.pipeline.stages.scored import JudgeUse, ScoredStage, excess_of, judge_identities
from trl_tldr.pipeline.stages.views import save_token_views, send_to_trackers
from trl_tldr.records import Metrics, Row
from trl_tldr.report.sentences import circular_text
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rollouts.episode import Episode, episodes_from_data
from trl_tldr.rollouts.task import Task
from trl_tldr.runs.folder import RunFolder

logger = logging.getLogger(__name__)


class EvalStage(ScoredStage):
    """It covers the run's every model and reward. Gains are over the policy that the others start from."""

    CONFIG = EvalConfig

    @property
    def listed_rewards(self) -> list[Any]:
        return self.recipe.rewards or []

    def identities(self) -> dict[str, Any]:
        own = (
            {f"{self.name}.prompts": data_identity(source, TEST)} if (source := self.config.prompts) is not None else {}
        )
        for name in self._with_own_tools:
            own |= environment_settings(self.recipe, name)
        return super().identities() | judge_identities(self) | own

    def inputs(self) -> dict[str, Fingerprint]:
        found = super().inputs()
        for name in self._with_own_tools:
            found |= environment_inputs(self.recipe, name)
        return found

    @property
    def _with_own_tools(self) -> list[str]:
        """Itself, for the recipe's tools, and the stages that state others. It samples their policies with those."""
        return [self.name, *(name for name, keys in self.recipe.sections.items() if "tools" in keys)]

    def _rows(self, context: Context) -> dict[str, tuple[Dataset, Metrics]]:
        """The data on which the run's models can be evaluated, as far as the recipe names it."""
        data, models, splits = self.recipe.data, context.models(), {}
        kinds = [context.stages[name].kind for name in models]
        if any(kind.answers for kind in kinds) and (self.config.prompts or data.sources(data.prompt_source)):
            split = TEST if self.config.prompts else "validation"
            prompts, account = context.data.prompts(self, split, unseen_by=models)
            if self.recipe.environment and "completion" in prompts.column_names:  # which no environment has answered
                prompts = prompts.remove_columns(["completion", "completion_ids"])
                account = account | {"unused_references": len(prompts)}
            splits[self._prompts] = prompts, account
        if (self.measures or any(kind.predictor for kind in kinds)) and data.comparisons:
            splits["comparisons"] = context.data.rows(self, "comparisons", "validation", unseen_by=models)
            if self.config.cnndm_query_length and has_news_split(data):
                splits["cnndm"] = context.data.rows(self, "comparisons", NEWS_SPLIT, unseen_by=models)
        return splits

    @property
    def _prompts(self) -> str:
        """The name of their split in summary.json, whose keys scripts read and so do not change."""
        return "summaries" if self.recipe.data.prompt_source == "completions" and not self.config.prompts else "prompts"

    def check(self, context: Context) -> None:
        config, splits = self.config, self._rows(context)
        if not splits:
            raise UserError(
                f"There is nothing to evaluate: {context.folder.path} has no model for which `data` is set."
            )
        for need in self.reward_needs():
            if need.stage not in context.models("reward model"):
                raise UserError(
                    f"`rewards` names {need.stage}, which is no reward stage that {context.folder.path} has or runs."
                )
        first, measures = splits[self._prompts][0][0] if self._prompts in splits else {}, Measures.of(context, self)
        has_opponent = "completion" in first or (context.baseline() and len(context.models("policy", "samples")) > 1)
        if config.judges and not (first and has_opponent):
            raise UserError(
                f"`{self.name}.judge` compares a policy's responses with references, or with those of the model that "
                "it started from. The run needs a policy, prompts, and one of the two."
            )
        if config.gold and not (context.baseline() and measures.weights and first):
            raise UserError(f"`{self.name}.gold` needs the model that policies start from, a reward, and prompts.")
        if measures.weights.get(config.gold_stage):
            raise UserError(
                f"`{self.name}.gold` is {config.gold!r}, which would be circular: it is the reward that it should "
                f"check. Name a further stage of the kind reward, or a judge: {NAMES}."
            )
        if config.gold_stage not in (None, *context.models("reward model")):
            raise UserError(
                f"`{self.name}.gold` is {config.gold!r}, but must be a further stage of the kind reward that the run "
                f"trains, or a judge: {NAMES}."
            )
        if (
            config.gold
            and not config.gold_stage
            and not config.gold.startswith("reward:")
            and "completion" not in first
        ):
            raise UserError(f"A judge in `{self.name}.gold` needs references. Name a reward model instead.")
        for judges in (config.judges, [] if config.gold_stage else listed(config.gold)):
            check_judge(judges, config, context.folder.path)
        for who, reason in (("judge", measures.why_judge_is_circular), ("gold", measures.why_gold_is_circular)):
            if reason:  # said now too, while another can still be chosen at no cost
                logger.warning("%s", circular_text(f"`{self.name}.{who}`", reason))
        measures.require_independent()
        if (self.measures or config.prompts) and not first:
            key = "measures" if self.measures else f"{self.name}.prompts"
            raise UserError(f"`{key}` is for a policy's responses, so the run needs a policy and prompts.")
        if first:
            for name in context.models("policy", "samples"):
                context.stages[name].check_environment(context, first)
            further = [entry for entry in measures.entries if entry not in self.rewards]
            self.check_rewards(context, splits[self._prompts][0], further)

    def run(self, context: Context) -> Metrics:
        config, baseline, measures = self.config, context.baseline(), Measures.of(context, self)
        metrics: Metrics = {"models": context.models(), "baseline": baseline, "policies": {}, "preferences": {}}
        splits = self._rows(context)
        metrics["data"] = {name: account for name, (_, account) in splits.items()}
        samples: dict[str, list[Row]] = {}
        rows: dict[str, list[Row]] = {"pairs": [], "pool": []}
        if self._prompts in splits:
            samples, rows["pool"], further = self._policies(measures, splits[self._prompts][0])
            metrics, rows = metrics | further, rows | {f"samples-{name}": own for name, own in samples.items()}
        if "comparisons" in splits:
            rows["pairs"] = self._pair_rows(context, splits["comparisons"][0], "pairs", measures)
            metrics["preferences"], metrics["pairs"] = preference_metrics(rows["pairs"]), len(rows["pairs"])
            metrics |= measures.agreements(rows["pairs"])
        if "cnndm" in splits:
            articles = self._pair_rows(context, splits["cnndm"][0], "pairs-cnndm")
            metrics["cnndm_preferences"] = preference_metrics(articles)
        metrics["length"] = length_audit(rows, baseline=baseline)
        if config.judges:
            context.release_models()
            metrics["judge"] = judge_samples(measures, samples, rows["pool"])
        send_to_trackers(context, self, metrics, samples)
        return metrics | ({"unanswered": unanswered_text(context.unanswered)} if context.unanswered else {})

    def has_new_input(self, folder: RunFolder) -> bool:
        return "unanswered" in (folder.metrics(self.name) or {})

    def shortfall(self, metrics: Metrics) -> str | None:
        judge = metrics.get("judge", {})
        rates = judge.get("withheld", judge).get("policies", {}).values()
        if rates and not any(rate["judged"] for rate in rates):
            file = f"{self.name}/verdicts-*.jsonl"
            return metrics.get("unanswered", f"None of the judge's verdicts can be read. Its replies are in {file}.")
        if silent := self._silent_rewards(metrics):
            return f"The reward `{silent[0]}` has scored no response. They are in {self.name}/samples-*.jsonl."
        return metrics.get("unanswered")

    @staticmethod
    def _silent_rewards(metrics: Metrics) -> list[str]:
        """Those that count towards the score, and gave None for every response that they could read."""
        silent, policies = [], metrics.get("policies", {}).values()
        for name, direction in metrics.get("directions", {}).items():
            counts = metrics["scored_by"].get(name) if metrics["scored_by"] else direction
            means = [policy["by_reward"][name]["mean"] for policy in policies]
            if counts and name not in metrics["floors"] and all(mean is None for mean in means):
                silent.append(name)
        return silent

    def _policies(self, measures: Measures, prompts: Dataset) -> tuple[dict[str, list[Row]], list[Row], Metrics]:
        """Each policy's rows, which it saves too, the pool's, and the figures."""
        context, config, baseline = measures.context, self.config, measures.context.baseline()
        samples, metrics = self._samples(measures, prompts)
        metrics |= {"temperature": config.temperature, "response_length": config.response_length}
        metrics |= sample_metrics(samples, baseline, measures.scoring)
        tools = {name: tools_of(self.recipe, name) for name in context.models("policy", "samples")}
        metrics |= {"tools": tools} if any(tools.values()) else {}
        for name, own in samples.items():
            context.save_rows(self, f"samples-{name}", own)
        pool: list[Row] = []
        few = pool_prompts(prompts, config.pool_prompts)
        if config.pool_size and baseline and metrics["scored_by"]:
            pool, curves = measure_optimization(measures, few, samples)
            metrics |= {"overoptimization": curves} if curves else {}
        if config.pool_size and (checks := passable(metrics)):
            for name, attempts in draw_attempts(measures, few, pool, checks).items():
                metrics["policies"][name]["pass_at"] = pass_metrics(attempts, metrics)
            metrics["attempts"] = {"posts": len(few), "temperature": config.kl_temperature}
        return samples, pool, metrics

    def _samples(self, measures: Measures, prompts: Dataset) -> tuple[dict[str, list[Row]], Metrics]:
        """Each policy's rows, and the figures that only a loaded model gives."""
        context, asked = measures.context, list(prompts)
        answers, metrics = self._answers(context, asked)
        episodes = {name: own.episodes for name, own in answers.items()}
        samples = {name: _sample_rows(own) for name, own in answers.items()}
        if "completion" in prompts.column_names:
            rows, references = _references(context.task(self.config), asked)
            samples, episodes = {REFERENCES: rows} | samples, {REFERENCES: references} | episodes
        # All together, so that a prompt is computed once.
        measures.add_to([*chain(*samples.values())], [*chain(*episodes.values())])
        samples, kept = counted_samples(samples, measures.scoring)
        metrics["unscored_posts"] = len({asked[at][PROMPT_ID] for at in set(range(len(asked))) - set(kept)})
        metrics |= save_token_views(context, self, episodes, kept[: self.config.shown_prompts])
        return samples, metrics

    def _answers(self, context: Context, examples: list[Row]) -> tuple[dict[str, Answers], Metrics]:
        answers = {}
        first, seconds = context.baseline(), {}
        baseline: Any = first and to_device(context.policy(first), PartialState().device)
        for name in context.models("policy", "samples"):
            started = time.monotonic()
            if name == first:
                answers[name] = context.answers(baseline, examples, self.config, baseline, name)
            else:
                answers[name] = context.stages[name].answer(context, examples, self.config, baseline)
            seconds[name] = round(time.monotonic() - started, 1)
        return answers, {"sampling_seconds": seconds} | ({"parameters": _parameters(baseline)} if first else {})

    def _pair_rows(self, context: Context, pairs: Dataset, file: str, measures: Measures | None = None) -> list[Row]:
        """Saves them too. Each figure in a row is `[chosen, rejected]`."""
        sequences = Sequences.of([*pairs["prompt_ids"]] * 2, [*pairs["chosen_ids"], *pairs["rejected_ids"]])
        columns: dict[str, list[Any]] = {"tokens": sequences.lengths().tolist()}
        episodes = episodes_from_data([*pairs] * 2, sequences, [*pairs["chosen"], *pairs["rejected"]])
        inputs = RewardInputs(episodes, context.tokenizer)
        for name in context.models():
            if rewards := context.stages[name].rewards_for(context, inputs, self.config.max_tokens_per_pass):
                columns[name] = rewards
        numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(pairs[PROMPT_ID]))}
        rows = list(pairs.remove_columns(["prompt_ids", "chosen_ids", "rejected_ids"]))
        for at, row in enumerate(rows):
            row["prompt"] = prompt_of(row)
            row.pop(CHAT, None)
            row.pop(RANKING, None)
            row |= {"post": numbers[row.pop(PROMPT_ID)]}
            row |= {name: own[at :: len(rows)] for name, own in columns.items()}
        if measures:
            measures.add_to_pairs(rows, pairs, episodes)
        context.save_rows(self, file, rows)
        return rows

    def judge_uses(self, context: Context, hardware: work.Hardware) -> list[JudgeUse]:
        measures = Measures.of(context, self)
        if not any(entry.is_judge for entry in measures.entries) or self._prompts not in (
            splits := self._rows(context)
        ):
            return []
        return measures.judge_uses(splits[self._prompts][0], len(splits.get("comparisons", [()])[0]))

    def workload(self, hardware: work.Hardware) -> work.Workload:
        size = self.config.batch_size
        outside = [excess_of(self.recipe, name) for name in self.recipe.sections]
        stages = (check_stage(name, self.recipe) for name in self.recipe.stages if name != self.name)
        sizes = [size for stage in stages if isinstance(stage, ScoredStage) for size in stage.reward_sizes()]
        further = max(0, *outside, *sizes, *self.reward_sizes(*self.config.all_judges()))  # one is loaded at a time
        frozen = work.POLICY, work.POLICY
        return work.Workload((), frozen, size, self.config.response_length, (size, size), further_parameters=further)

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        """Each policy samples, each but the first is compared with it, and each predictor reads the pairs."""
        kinds = [self.recipe.kind_of(name) for name in dict.fromkeys([self.recipe.start, *self.recipe.stages])]
        reads = 3 * sum(kind.makes == "policy" for kind in kinds) - 2
        scorers = sum(kind.makes == "reward model" for kind in kinds)
        implicit = 2 * sum(kind.answers and kind.predictor is not None for kind in kinds)
        prompts, pairs = (
            min(rows, self.config.max_eval_rows or rows) for rows in (costs.data.held_posts, costs.data.held_pairs)
        )
        prompt = (reads + scorers) * costs.data.post * costs.body + reads * costs.data.response * costs.head
        pair = (scorers + implicit) * costs.data.pair(
            True
        ) * costs.body + implicit * 2 * costs.data.response * costs.head
        pool = min(prompts, self.config.pool_prompts) * (self.config.pool_size or 0) * costs.data.response
        return prompts * prompt + pairs * pair + pool * ((1 + scorers) * costs.body + costs.head)


def _sample_rows(answers: Answers) -> list[Row]:
    rows = [saved_row(episode) for episode in answers.episodes]
    for number, row in enumerate(rows):
        if "reference" in row:
            row |= rouge(row["reference"], row["summary"])
        if answers.kls:
            row["kl"] = answers.kls[number]
    return rows


def _references(task: Task, examples: list[Row]) -> tuple[list[Row], list[Episode]]:
    """The data's own responses, as a policy's samples. A chat's row ends with its turn, where a sample would."""
    prompts, responses, texts = encode_references(examples, task.tokenizer, sampled_from=True)
    rows = []
    for example, prompt, response in zip(examples, prompts, responses, strict=True):
        ends = [at + 1 for at, token in enumerate(response) if example.get(CHAT) and token in task.stop_token_ids]
        rows.append(saved_row(task.episode(example, prompt, response[: max(ends, default=None)])))
    return rows, episodes_from_data(examples, Sequences(prompts, responses), texts or [])


def _parameters(policy: Any) -> int:
    return unwrap_model(policy).num_parameters() - sum(
        w.numel() for name, w in policy.named_parameters() if "lora_" in name
    )


STAGE = EvalStage
