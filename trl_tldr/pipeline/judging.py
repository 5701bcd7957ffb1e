"""The eval stage's judge: each policy against the reference summaries."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import PartialState

from trl_tldr.audits import agreement, longest_of_n, paired_difference, win_rate
from trl_tldr.audits.win_rates import WINS
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.judges import Ledger, Panel, judge_pairs, make_judge
from trl_tldr.evaluation.judges.base import Judge
from trl_tldr.evaluation.judges.local import RewardJudge
from trl_tldr.evaluation.judges.settings import listed, settings_for, split_name
from trl_tldr.evaluation.rescoring import rescored
from trl_tldr.models.processes import across_processes
from trl_tldr.models.weights.loading import adapter_config, load_tokenizer
from trl_tldr.pipeline.context import Context

logger = logging.getLogger(__name__)

CALLS_FILE = "eval/calls.jsonl"


def check_judge(config: EvalConfig, run: Path) -> None:
    """What can be found wrong before hours of training: a template, a missing key, a model that is not there."""
    for names in filter(None, [config.judges, listed(config.gold)]):
        judge = _judge(names, config)
        for member in judge.members if isinstance(judge, Panel) else [judge]:
            kind, source = split_name(member.name)
            if kind == "openai":
                member.model.require_key()  # type: ignore[attr-defined]
            elif run.resolve() not in Path(source).resolve().parents:
                load_tokenizer(source)


def _judge(names: list[str], config: EvalConfig) -> Judge:
    judge = make_judge(names, settings_for(names, config.judge_settings))
    judge.workers = max(judge.workers // PartialState().num_processes, 1)
    return judge


def _against_references(context: Context, judge: Judge, ledger: Ledger, rows: list[Row], name: str) -> list[Row]:
    """Saves the verdicts too."""
    pairs = [{"prompt": row["prompt"], "a": row["summary"], "b": row["reference"]} for row in rows]
    title = f"Judging {name}" if PartialState().is_main_process else None
    verdicts = across_processes(
        lambda share: judge_pairs(judge, pairs[share.start : share.stop], ledger, title=title), len(pairs)
    )
    context.save_rows(f"verdicts-{name}", verdicts)
    if failed := [row["failed"] for row in verdicts if "failed" in row]:
        raise UserError(
            f"The judge gave no answer on {len(failed)} pairs: {failed[0]} Its other answers are saved, and the "
            "same command asks only for the rest."
        )
    return verdicts


def gold_scores(context: Context, config: EvalConfig, rows: list[Row]) -> list[float | None]:
    """A reward model's scores, or from another judge 1 for beating the reference, ½ for a tie and 0 for a loss."""
    judge = _judge(listed(config.gold), config)
    if isinstance(judge, RewardJudge):
        return rescored(judge.model, judge.tokenizer, rows, config.max_tokens_per_pass, "Scoring by `gold`")
    verdicts = _against_references(context, judge, Ledger(context.folder.path / CALLS_FILE), rows, "gold")
    return [WINS.get(row["winner"]) for row in verdicts]


def judge_samples(
    context: Context, config: EvalConfig, samples: dict[str, list[Row]], pool: Sequence[Row] = ()
) -> dict[str, Any]:
    judge, ledger = _judge(config.judges, config), Ledger(context.folder.path / CALLS_FILE)

    def judged(name: str, rows: list[Row]) -> list[Row]:
        return _against_references(context, judge, ledger, rows[: config.max_judged_rows], name)

    verdicts = {name: judged(name, rows) for name, rows in samples.items() if name != "reference"}
    policies = {name: win_rate(rows) for name, rows in verdicts.items()}
    for name, rows in verdicts.items():
        if name != "sft" and any(
            a["winner"] and b["winner"] for a, b in zip(rows, verdicts.get("sft", ()), strict=False)
        ):
            policies[name]["over_sft"] = paired_difference(rows, verdicts["sft"])
    figures: dict[str, Any] = {"judges": config.judges, "mode": config.judge_mode, "policies": policies}
    if pool:
        figures["longest_of_n"] = win_rate(judged("longest", longest_of_n(pool)))
    if "score" in samples["reference"][0]:
        judged_rows = [row for rows in verdicts.values() for row in rows]
        by_reward = [
            vote for name in verdicts for vote in _reward_votes(samples[name], samples["reference"], verdicts[name])
        ]
        figures["reward_agreement"] = agreement(_numbered(by_reward), _numbered(judged_rows))
    return figures | {"shares_base": related_judges(config.judges, _own_models(context))}


def _reward_votes(samples: list[Row], references: list[Row], verdicts: list[Row]) -> list[Row]:
    gaps = (ours["score"] - theirs["score"] for ours, theirs in zip(samples, references, strict=True))
    return [
        row | {"winner": "a" if gap > 0 else "b" if gap < 0 else "tie"}
        for row, gap in zip(verdicts, gaps, strict=False)
    ]


def _numbered(rows: list[Row]) -> list[Row]:
    """Two policies may write the same summary, which must not pair each one's vote with the other's too."""
    return [row | {"a": f"{number}: {row['a']}"} for number, row in enumerate(rows)]


def _own_models(context: Context) -> list[str]:
    stages = (context.location(name)[0] for name in ("sft", "reward", "ppo", "dpo"))
    return [*filter(None, [context.recipe.model]), *stages]


def related_judges(judges: list[str], models: list[str]) -> list[str]:
    """Those that are one of these models, an adapter of one, or by name a size or tuning of one. Warns of each."""
    families, related = set(map(_family, models)), []
    for judge in judges:
        kind, source = split_name(judge)
        adapter = None if kind == "openai" else adapter_config(source)
        if not families.isdisjoint(map(_family, [source, *([adapter.base_model_name_or_path] if adapter else [])])):
            logger.warning("The judge %s shares a base model with the policy, and may favour its summaries.", judge)
            related.append(judge)
    return related


def _family(model: str) -> str:
    """A folder's full path, or a name up to its size: `pythia` for EleutherAI/pythia-1b-deduped."""
    if Path(model).is_dir():
        return str(Path(model).resolve())
    name = model.lower().rpartition("/")[2].removeprefix("eleutherai_")
    return re.split(r"[-_:](?:\d+(?:\.\d+)?[mb]\b|instruct|chat|small|medium|large|xl|latest)", name)[0]
