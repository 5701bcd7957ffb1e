"""The eval stage's judge: each policy against the reference summaries."""

import logging
import re
from pathlib import Path
from typing import Any

from accelerate import PartialState

from trl_tldr.audits import agreement, paired_difference, win_rate
from trl_tldr.data.pairs import write_rows
from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.judges import Ledger, Panel, judge_pairs, make_judge
from trl_tldr.evaluation.judges.settings import split_name
from trl_tldr.models.loading import adapter_config, load_tokenizer
from trl_tldr.models.processes import across_processes
from trl_tldr.pipeline.context import Context

logger = logging.getLogger(__name__)

CALLS_FILE = "eval/calls.jsonl"


def check_judge(config: EvalConfig, run: Path) -> None:
    """What can be found wrong before hours of training: a template, a missing key, a model that is not there."""
    if not config.judges:
        return
    judge = make_judge(config.judges, config.judge_settings)
    for member in judge.members if isinstance(judge, Panel) else [judge]:
        kind, source = split_name(member.name)
        if kind == "openai":
            member.model.require_key()  # type: ignore[attr-defined]
        elif run.resolve() not in Path(source).resolve().parents:
            load_tokenizer(source)


def judge_samples(context: Context, config: EvalConfig, samples: dict[str, list[Row]]) -> dict[str, Any]:
    judge, ledger = make_judge(config.judges, config.judge_settings), Ledger(context.folder.path / CALLS_FILE)
    judge.workers = max(judge.workers // PartialState().num_processes, 1)
    is_main, verdicts = PartialState().is_main_process, {}
    for name in (name for name in samples if name != "reference"):
        rows = samples[name][: config.max_judged_rows]
        pairs = [{"prompt": row["prompt"], "a": row["summary"], "b": row["reference"]} for row in rows]

        def judged(share: range, pairs: list[Row] = pairs, title: str = f"Judging {name}") -> list[Row]:
            return judge_pairs(judge, pairs[share.start : share.stop], ledger, title=title if is_main else None)

        verdicts[name] = across_processes(judged, len(pairs))
        if is_main:
            write_rows(context.folder.path / f"eval/verdicts-{name}.jsonl", verdicts[name])
        if failed := [row["failed"] for row in verdicts[name] if "failed" in row]:
            raise UserError(
                f"The judge gave no answer on {len(failed)} pairs: {failed[0]} Its other answers are saved, and the "
                "same command asks only for the rest."
            )

    policies = {name: win_rate(rows) for name, rows in verdicts.items()}
    for name, rows in verdicts.items():
        if name != "sft" and any(
            a["winner"] and b["winner"] for a, b in zip(rows, verdicts.get("sft", ()), strict=False)
        ):
            policies[name]["over_sft"] = paired_difference(rows, verdicts["sft"])
    figures = {"judges": config.judges, "mode": config.judge_mode, "policies": policies}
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
