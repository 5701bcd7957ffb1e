"""An evaluation that an earlier release stored, counted again from its rows. Changes no file, and loads no torch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from trl_tldr.audits import length_audit, longest_of_n, overoptimization, win_rate
from trl_tldr.audits.evaluation import (
    VERDICT_FIGURES,
    ByPolicy,
    Figures,
    counted_pool,
    counted_samples,
    pass_figures,
    sample_figures,
    verdict_figures,
    with_gold,
    withheld_if_unfit,
)
from trl_tldr.audits.metrics import Row, posts_of
from trl_tldr.evaluation.judges.settings import listed
from trl_tldr.kinds import DEFAULT_START, REFERENCES, kinds_in
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.pipeline.running.circularity import why_circular, why_gold_is_circular
from trl_tldr.pipeline.running.saved_rewards import Saved, judge_needs_end, scoring_of, uses_of_rewards
from trl_tldr.rollouts.scoring import Scoring, decided_by_ending

Files = dict[str, list[Row]]  # an evaluation's rows, by the name of their file


def is_outdated(evaluation: Figures) -> bool:
    return bool(evaluation.get("policies")) and "directions" not in evaluation


def recounted(stored: Figures, files: Files, run: Path, recipe: Saved) -> tuple[Figures, Files]:
    """Its figures and rows, as they would be saved today. One whose samples are gone stays, marked `lacks_rows`."""
    if not all(files.get(f"samples-{name}") for name in stored["policies"]):
        return stored | {"lacks_rows": True}, files
    models, baseline, kinds = stored["models"], stored.get("baseline", DEFAULT_START), kinds_in(recipe)
    policies = [name for name in models if kinds[name].answers]
    reward_stages = [name for name in models if kinds[name].makes == "reward model"]
    weights = stored.get("scored_by", dict.fromkeys(reward_stages[:1], 1.0))
    files = {name: _as_today(rows, weights) for name, rows in files.items()}
    samples = {name: files[f"samples-{name}"] for name in stored["policies"]}
    entries = _entries(list(next(iter(samples.values()))[0].get("rewards", ())), recipe, models, reward_stages)
    scoring = scoring_of(recipe, models, entries, weights)

    asked = len(set(posts_of(next(iter(samples.values())))))
    samples, _ = counted_samples(samples, scoring)
    figures = stored | sample_figures(samples, baseline, scoring)
    figures["unscored_posts"] = stored.get("unscored_posts", 0) + asked - figures["posts"]
    files |= {f"samples-{name}": rows for name, rows in samples.items()}
    for name in (name for name in policies if f"attempts-{name}" in files):
        attempts = _without_repeats(files[f"attempts-{name}"])
        if rates := pass_figures(attempts, figures):
            figures["policies"][name]["pass_at"] = rates
            figures["attempts"] = stored["attempts"] | {"posts": len({row["post"] for row in attempts})}
    if not any("pass_at" in policy for policy in figures["policies"].values()):
        figures.pop("attempts", None)

    if "judge" in stored:
        if judge_needs_end(recipe, models, stored["judge"]["judges"]):
            files |= _decided_by_ending(files, stored["judge"].get("against", REFERENCES))
        circular = why_circular(stored["judge"]["judges"], run, recipe, policies)
        figures["judge"] = _judge_figures(stored["judge"] | {"circular": circular}, files, samples, baseline)

    curves = figures.pop("overoptimization", {})
    drawn = _without_repeats([*files.pop("pool", ()), *files.pop("checkpoints", ())])
    if drawn := counted_pool(drawn, samples, scoring)[0] if figures["scored_by"] else []:
        gold, summed = curves.get("gold"), [entry for entry in entries if weights.get(entry.name)]
        circular = gold and why_gold_is_circular(gold, summed, run, recipe, policies)
        drawn = _with_gold(drawn, None if circular else gold, scoring, judge_needs_end(recipe, models, listed(gold)))
        files["pool"], files["checkpoints"] = (
            [row for row in drawn if ("step" in row) == has] for has in (False, True)
        )
        figures["overoptimization"] = curves | overoptimization(files["pool"], files["checkpoints"])
        figures["overoptimization"]["circular"] = circular
    return figures | {"length": length_audit(files, baseline=baseline)}, files


def _as_today(rows: list[Row], weights: dict[str, float]) -> list[Row]:
    """The first release had one reward, and saved only its `score`."""
    if not (rows and "score" in rows[0] and "rewards" not in rows[0]):
        return rows
    return [row | {"rewards": dict.fromkeys(weights, row["score"])} for row in rows]


def _entries(names: Sequence[str], recipe: Saved, models: Sequence[str], reward_stages: list[str]) -> list[RewardEntry]:
    """What each measured reward was. Of several with one name, the later ones were saved as NAME_2 and so on."""
    uses = [entry for entry, _ in uses_of_rewards(recipe, models)]
    top = uses[: len(recipe.get("rewards") or ())]
    known: list[RewardEntry] = []
    for entry in (*top, *(RewardEntry(name, name) for name in reward_stages), *uses):
        if entry in top or not any(map(entry.scores_like, known)):
            known.append(entry)
    entries = []
    for name in names:
        alike = [entry for entry in known if name == entry.name or name.rpartition("_")[0] == entry.name]
        alike.sort(key=lambda entry: entry.name != name)
        if alike:
            known.remove(alike[0])
        # One that the recipe no longer names is taken for a function, whose scores stand as they are.
        entries.append(replace(alike[0], name=name) if alike else RewardEntry("unknown:function", name))
    return entries


def _without_repeats(rows: Sequence[Row]) -> list[Row]:
    """A repeated prompt used to be drawn for under a new `post` each time. Today only the first is."""
    firsts: dict[Hashable, int] = {}
    prompts = zip(rows, posts_of(rows), strict=True)
    return [row for row, prompt in prompts if firsts.setdefault(prompt, row["post"]) == row["post"]]


def _decided_by_ending(files: Files, against: str) -> Files:
    judged = {name.removeprefix("samples-"): rows for name, rows in files.items() if name.startswith("samples-")}
    judged["longest"] = longest_of_n(files.get("pool", ()))
    opponent = None if against == REFERENCES else judged[against]
    return {
        f"verdicts-{name}": decided_by_ending(files[f"verdicts-{name}"][: len(rows)], rows, opponent)
        for name, rows in judged.items()
        if f"verdicts-{name}" in files
    }


def _judge_figures(stored: Figures, files: Files, samples: ByPolicy, baseline: str | None) -> Figures:
    figures = {"card": None} | {key: own for key, own in stored.items() if key not in (*VERDICT_FIGURES, "withheld")}
    verdicts = {name: files[f"verdicts-{name}"] for name in samples if f"verdicts-{name}" in files}
    figures |= verdict_figures(verdicts, samples, baseline, stored.get("against", REFERENCES))
    if longest := files.get("verdicts-longest"):
        figures["longest_of_n"] = win_rate(longest)
    return withheld_if_unfit(figures)


def _with_gold(rows: list[Row], gold: str | None, scoring: Scoring, needs_end: bool) -> list[Row]:
    if gold is None:
        return [{key: value for key, value in row.items() if key != "gold"} for row in rows]
    if gold in scoring.directions:  # a reward stage
        return [row | {"gold": row["rewards"][gold]} for row in rows]
    return with_gold(rows, [row["gold"] for row in rows], needs_end)
