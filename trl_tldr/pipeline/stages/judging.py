"""A stage's judge, and the evaluation's use of it: each policy against the references, or else the start."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from accelerate import PartialState

from trl_tldr.audits import longest_of_n, report_card, win_rate
from trl_tldr.audits.evaluation import verdict_metrics, withheld_if_unfit
from trl_tldr.data.loading import read_comparisons
from trl_tldr.data.winners import WINS
from trl_tldr.evaluation.config import JudgingConfig
from trl_tldr.evaluation.judges import Ledger, judge_pairs, make_judge
from trl_tldr.evaluation.judges.base import Judge
from trl_tldr.evaluation.judges.scorers import RewardJudge
from trl_tldr.evaluation.judges.settings import listed, make_helper, settings_for, split_name
from trl_tldr.evaluation.rescoring import rescored
from trl_tldr.kinds import REFERENCES
from trl_tldr.models.processes import across_processes
from trl_tldr.models.weights.loading import adapter_config
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.pair_sources import report_card_pairs
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.pipeline.stages.measures import Measures
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.scoring import decided_by_ending
from trl_tldr.runs.folder import CALLS_FILE

logger = logging.getLogger(__name__)


def check_judge(names: list[str], config: JudgingConfig, run: Path) -> None:
    """What can be found wrong before hours of training: a template, a missing key, a model that is not there."""
    if not names:
        return
    _judge(names, config)
    for name in (*names, *filter(None, [config.judge_settings.obfuscate_with])):
        if run.resolve() not in Path(split_name(name)[1]).resolve().parents:  # or else the run has yet to train it
            own = replace(config.judge_settings, obfuscate_with=None)
            if name in names:
                make_judge(name, settings_for([name], own)).require_ready()
            else:
                make_helper(name, own).require_ready()


def _judge(names: list[str], config: JudgingConfig) -> Judge:
    judge = make_judge(names, settings_for(names, config.judge_settings))
    judge.workers = max(judge.workers // PartialState().num_processes, 1)
    return judge


def ask_judge(context: Context, stage: Stage, judge: Judge | list[str], pairs: list[Row], file: str) -> list[Row]:
    """Saves the verdicts too, and the calls, so that none is made twice."""
    asked = judge if isinstance(judge, Judge) else _judge(judge, stage.config)
    ledger = Ledger(context.folder.path / stage.name / CALLS_FILE)
    title = f"Judging ({file})" if PartialState().is_main_process else None
    verdicts = across_processes(
        lambda share: judge_pairs(asked, pairs[share.start : share.stop], ledger, title=title), len(pairs)
    )
    context.save_rows(stage, file, verdicts)
    context.unanswered += [row["failed"] for row in verdicts if "failed" in row]
    return verdicts


def unanswered_text(reasons: Sequence[str]) -> str:
    return (
        f"The judge gave no answer on {len(reasons)} pairs: {reasons[0]} Its other answers are saved, and the same "
        "command asks only for the rest."
    )


def check_against_people(
    context: Context, stage: Stage, judge: Judge, votes: list[Row], limit: int | None = None
) -> Metrics:
    """The judge's report card."""
    asked = report_card_pairs(votes, limit).items()
    verdicts, attacks = (ask_judge(context, stage, judge, pairs, f"card-{name}") for name, pairs in asked)
    return report_card(verdicts, votes, attacks)


def _against(rows: Sequence[Row], others: Sequence[Row] | None = None) -> list[Row]:
    """Against the references, or against another policy's responses to the same rows."""
    theirs = [row["reference"] for row in rows] if others is None else [row["summary"] for row in others]
    return [
        {"post_id": row["post_id"], "prompt": row["prompt"], "a": row["summary"], "b": other}
        for row, other in zip(rows, theirs, strict=False)
    ]


def gold_scores(context: Context, stage: Stage, rows: list[Row]) -> list[float | None]:
    """A reward model's scores, or from another judge 1 for beating the reference, ½ for a tie and 0 for a loss."""
    judge = _judge(listed(stage.config.gold), stage.config)
    if isinstance(judge, RewardJudge):
        return rescored(judge.model, judge.reader, rows, stage.config.max_tokens_per_pass, "Scoring by `gold`")
    verdicts = ask_judge(context, stage, judge, _against(rows), "verdicts-gold")
    return [WINS.get(row["winner"]) for row in verdicts]


def judge_samples(measures: Measures, samples: dict[str, list[Row]], pool: Sequence[Row]) -> Metrics:
    """Each policy's win rate, and what speaks against the judge."""
    context, stage, config = measures.context, measures.stage, measures.stage.config
    judge, card = _judge(config.judges, config), None
    if config.judge_check_rows and stage.recipe.data.comparisons:
        votes = read_comparisons(stage.recipe.data, "validation")[0]
        card = check_against_people(context, stage, judge, votes, config.judge_check_rows)
    against = REFERENCES if REFERENCES in samples else str(context.baseline())
    opponent = None if against == REFERENCES else samples[against]

    def judged(name: str, rows: list[Row]) -> list[Row]:
        pairs = _against(rows[: config.max_judged_rows], opponent)
        verdicts = ask_judge(context, stage, judge, pairs, f"verdicts-{name}")
        if measures.judge_needs_end(config.judges):
            verdicts = decided_by_ending(verdicts, rows, opponent)
            context.save_rows(stage, f"verdicts-{name}", verdicts)
        return verdicts

    verdicts = {name: judged(name, rows) for name, rows in samples.items() if name != against}
    metrics = {"judges": config.judges, "mode": config.judge_settings.mode, "against": against, "card": card}
    metrics |= verdict_metrics(verdicts, samples, context.baseline(), against)
    if pool and against == REFERENCES:
        metrics["longest_of_n"] = win_rate(judged("longest", longest_of_n(pool)))
    metrics["circular"] = measures.why_judge_is_circular
    metrics["shares_base"] = [] if metrics["circular"] else related_judges(config.judges, _own_models(context))
    return withheld_if_unfit(metrics)


def _own_models(context: Context) -> list[str]:
    stages = (context.location(name)[0] for name in context.models())
    return [*filter(None, [context.recipe.model]), *stages]


def related_judges(judges: list[str], models: list[str]) -> list[str]:
    """Those that are one of these models, an adapter of one, or by name a size or tuning of one. Warns of each."""
    families, related = set(map(_family, models)), []
    for judge in judges:
        kind, source = split_name(judge)
        adapter = None if kind == "openai" else adapter_config(source)
        if not families.isdisjoint(map(_family, [source, *([adapter.base_model_name_or_path] if adapter else [])])):
            logger.warning("The judge %s shares a base model with the policy, and may favour its responses.", judge)
            related.append(judge)
    return related


def _family(model: str) -> str:
    """A folder's full path, or a name up to its size: `pythia` for EleutherAI/pythia-1b-deduped."""
    if Path(model).is_dir():
        return str(Path(model).resolve())
    name = model.lower().rpartition("/")[2].removeprefix("eleutherai_")
    return re.split(r"[-_:](?:\d+(?:\.\d+)?[mb]\b|instruct|chat|small|medium|large|xl|latest)", name)[0]
