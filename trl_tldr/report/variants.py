"""The variants among several runs: which differ only in their seed, and what sets each group apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from trl_tldr.kinds import AS_IT_IS
from trl_tldr.records import Row
from trl_tldr.report.comparison import description
from trl_tldr.report.formats import number_text, short_name
from trl_tldr.report.results import HEADLINES, MEASURE, Results, headlines, spreads, subjects_of
from trl_tldr.report.tables import Cells, Table

LONGEST_LABEL = 80  # characters

Settings = dict[str, Any]  # by recipe key


def variants(runs: Sequence[Results], settings: Sequence[Settings]) -> list[Row]:
    """A row for each group, with its metrics over seeds. It goes by its name in a sweep, or else by its values."""
    members, stated = defaultdict(list), {}
    for run, own in zip(runs, settings, strict=True):
        texts = {key: json.dumps(value) for key, value in own.items() if key != "seed"}
        group = _model_of(run), run.variant, tuple(sorted(texts.items()))
        members[group].append(run)
        stated[group] = texts
    rows = []
    for group, seeds in members.items():
        model, named, _ = group
        peers = [texts for (other_model, *_), texts in stated.items() if other_model == model]
        keys = _telling_keys(stated[group], peers)
        changes = list(dict.fromkeys(_value_text(seeds[0], key, stated[group].get(key)) for key in keys))
        label = ", ".join(changes) or AS_IT_IS
        if named not in (None, AS_IT_IS) or len(label) > LONGEST_LABEL:
            label = named or seeds[0].name[-LONGEST_LABEL:]
        rows.append(
            {
                "model": model,
                "variant": label,
                "changes": [text for text in changes if text not in label.split(", ")],
                "runs": seeds,
                "seeds": [run.recipe["seed"] for run in seeds],
                "is_papers_task": seeds[0].is_papers_task,
                "parameters": next(filter(None, (run.evaluation.get("parameters") for run in seeds)), None),
                "subjects": list(dict.fromkeys(name for run in seeds for name in subjects_of(run.evaluation))),
                "figures": spreads([headlines(run.stages, run.evaluated_in) for run in seeds]),
            }
        )
    return rows


def spread_table(groups: Sequence[Row], labels: Sequence[Cells], stage_label: Callable[[str], str] = str) -> Table:
    """A line for each stage of each group. A group's first line begins with its `labels`."""
    measures = (name.partition(MEASURE)[2] for group in groups for name in group["figures"] if MEASURE in name)
    columns = {f"_{name}": (column, style) for name, (column, style, _) in HEADLINES.items()}
    columns |= {MEASURE + name: (f"{name} (measure)", ".3f") for name in measures}
    rows = []
    for group, label in zip(groups, labels, strict=True):
        for number, subject in enumerate(group["subjects"] or [""]):
            cells = dict(label) if number == 0 else dict.fromkeys(label, "")
            cells["stage"] = stage_label(subject)
            for ending, (column, style) in columns.items():
                spread = group["figures"].get(subject + ending)
                cells[column] = number_text(spread["mean"], style, spread["sd"]) if spread else ""
            rows.append(cells)
    return Table.of(rows, text_columns=len(labels[0]) + 1)


def _telling_keys(own: dict[str, str], peers: list[dict[str, str]]) -> list[str]:
    """Those whose value most groups do not share. A group that has none is told by every key that varies."""
    values = {key: Counter(peer.get(key) for peer in peers) for key in sorted({key for peer in peers for key in peer})}
    varied = [key for key, counts in values.items() if len(counts) > 1]
    return [key for key in varied if 2 * values[key][own.get(key)] <= len(peers)] or varied


def _model_of(run: Results) -> str:
    return description(run, run.baseline) if run.baseline in run.stages else short_name(run.recipe.get("model") or "")


def _value_text(run: Results, key: str, stored: str | None) -> str:
    """As the recipe has it. The stored settings name a local file by its content."""
    section, _, field = key.partition(".")
    if stored is None:
        return f"no {section}"
    given = (run.recipe.get(section) or {}).get(field) or run.recipe.get(field) if field else run.recipe.get(key)
    if "files with content" not in stored or given is None:
        return f"{key}={stored}"
    sources = (one["from"] if isinstance(one, dict) else one for one in (given if isinstance(given, list) else [given]))
    return f"{key}={' '.join(map(short_name, sources))}"
