"""Where the commands get pairs to judge: a file, a run's samples, or human comparisons. Loads no torch."""

import logging
import random
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from trl_tldr.data import DataConfig
from trl_tldr.data.loading import read_comparisons
from trl_tldr.data.pairs import read_pairs, read_rows
from trl_tldr.data.prompt_keys import prompt_key
from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.records import Row
from trl_tldr.runs.folder import RunFolder

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


def pairs_from(source: Path, against: Path | None = None) -> list[Row]:
    """A file's rows, or the samples of a policy such as runs/mine/ppo, against the references or another policy's."""
    if not source.is_dir():
        if against is not None:
            raise UserError(
                "`--against` compares two policies' folders, such as runs/mine/ppo. A file has its own `b`."
            )
        return read_pairs(source)
    ours = _samples(source)
    if against is None and "reference" not in ours[0]:
        raise UserError(f"The prompts of {source} have no references. Name another policy with `--against`.")
    others = _samples(against) if against else []
    has_ids = all("post_id" in row for row in (*ours, *others))  # older runs have none
    key = "post_id" if has_ids and not any(map(_is_augmented, filter(None, (source, against)))) else "prompt"
    theirs = {row[key]: row["summary"] for row in others}
    rows = [
        {"prompt": row["prompt"], "a": row["summary"], "b": theirs.get(row[key]) if against else row["reference"]}
        for row in ours
    ]
    shared = [row for row in rows if row["b"] is not None]
    if not shared:
        raise UserError(f"{source} and {against} were evaluated on no common prompt.")
    if len(shared) < len(rows):
        logger.warning(
            "%d of %d prompts are left out, because %s has no response to them.",
            len(rows) - len(shared),
            len(rows),
            against,
        )
    return shared


def _is_augmented(policy: Path) -> bool:
    """Then an id stands for all the prompts that were made from one."""
    return bool(RunFolder(policy.resolve().parent).recipe().get("data", {}).get("augment"))


def _samples(policy: Path) -> list[Row]:
    run = RunFolder(policy.resolve().parent)
    evaluations = run.evaluations() if (run.path / RECIPE_FILE).is_file() else []
    files = (run.path / name / f"samples-{policy.resolve().name}.jsonl" for name in evaluations)
    if (file := next(filter(Path.is_file, files), None)) is None:
        raise UserError(f"{policy} is not a policy of a run that has been evaluated. Name one like runs/mine/ppo.")
    return read_rows(file, ("prompt", "summary"), ("reference",))


def human_votes(
    source: str, split: str, holds_out: bool = True, with_ties: bool = False, columns: Collection[str] = ()
) -> list[Row]:
    """Comparisons as votes.

    Without `holds_out`, a source that has no validation split is all training data.
    """
    config = DataConfig(comparisons=source) if holds_out else DataConfig(comparisons=source, validation_fraction=0)
    rows, report = read_comparisons(config, split, with_ties, columns)  # type: ignore[arg-type]
    logger.info("%s", report)
    return rows


def unseen_by(judges: list[str], votes: list[Row]) -> list[Row]:
    """Without the pairs that one of these judges was trained on, as far as the run that it is in tells."""
    seen = set()
    for kind, _, source in (name.partition(":") for name in judges):
        run = RunFolder(Path(source).expanduser().resolve().parent)
        if kind in ("trained", "reward") and Path(source).expanduser().is_dir() and (run.path / RECIPE_FILE).is_file():
            try:
                data = load_recipe(str(run.path / RECIPE_FILE)).data
                seen |= set(map(_likeness, read_comparisons(data, "train", with_ties=True)[0]))
            except UserError as error:
                logger.warning("Whether %s was trained on these pairs cannot be checked: %s", source, error)
    if not (kept := [vote for vote in votes if _likeness(vote) not in seen]):
        raise UserError("The judge was trained on all of these pairs. Give others, or `--split validation`.")
    if len(kept) < len(votes):
        logger.warning(
            "The judge was trained on %d of %d pairs, which are left out.", len(votes) - len(kept), len(votes)
        )
    return kept


def _likeness(vote: Row) -> tuple[str, frozenset[str]]:
    return prompt_key(vote["prompt"]), frozenset(prompt_key(vote[side]) for side in "ab")


def _identity(vote: Row) -> tuple[str, frozenset[str]]:
    return vote["prompt"], frozenset((vote["a"].strip(), vote["b"].strip()))


def distinct_pairs(votes: list[Row]) -> list[Row]:
    pairs = {_identity(row): row for row in votes}
    return [
        {key: row[key] for key in ("prompt", "a", "b", "reference", "columns") if key in row} for row in pairs.values()
    ]


def report_card_pairs(votes: list[Row], limit: int | None) -> dict[str, list[Row]]:
    """What a judge is asked for its report card: pairs that people voted on, and some answers against a padded copy."""
    from trl_tldr.audits import verbosity_pairs

    pairs = at_most(distinct_pairs(votes), limit)
    return {"people": pairs, "padded": [row for row in verbosity_pairs(pairs[::4]) if row["test"] == "attack"]}


def at_most(rows: list[Item], limit: int | None, seed: int = 0) -> list[Item]:
    """A random subset in the rows' order. A larger limit keeps a smaller one's rows, whose calls are saved."""
    require_above_zero("--max-rows", limit)
    if limit is None or limit >= len(rows):
        return rows
    logger.info("Using %d of %d rows.", limit, len(rows))
    return [rows[at] for at in sorted(random.Random(seed).sample(range(len(rows)), len(rows))[:limit])]
