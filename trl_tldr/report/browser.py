"""What the page's script shows: the evaluation's completions before and after, and training's episodes."""

import json
import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from trl_tldr.data.chat.conversation import REASONING_KEYS, chat_or_text
from trl_tldr.kinds import REFERENCES
from trl_tldr.records import Row
from trl_tldr.report.formats import counted
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import direction_of, opponent_of, prompts_text
from trl_tldr.runs.rollouts import Excerpt

# Over all stages, and again over all evaluations. Within these a browser opens the page at once.
MOST_COMPLETIONS, MOST_CHARACTERS = 4000, 4_000_000
TOTAL = "total score"  # browser.js knows it too
OUTCOMES = {"a": "prefers it to", "b": "ranks it below", "tie": "ties it with", None: "did not compare it with"}


def comparisons(run: Results) -> list[Row]:
    """For each evaluation, its prompts with every policy's completion."""
    evaluations = [one for one in (run, *run.further) if one.policies and all(map(one.samples, one.policies))]
    return [_comparison(one, len(evaluations)) for one in evaluations]


def _comparison(run: Results, shares: int) -> Row:
    names, judge = list(run.policies), run.evaluation.get("judge", {})
    views = {(view["post"], view["policy"]): view for view in run.rows.get("tokens", ())}
    groups = []
    for number, samples in enumerate(zip(*map(run.samples, names), strict=False)):
        answers = []
        for name, sample in zip(names, samples, strict=True):
            judged = run.rows.get(f"verdicts-{name}", []) if judge.get("policies") else []  # else they are withheld
            answer = _answer(sample, "summary") | _token_view(views.get((number, name), {}))
            if number < len(judged):
                answer["notes"].append(f"the judge {OUTCOMES[judged[number]['winner']]} {opponent_of(judge)}")
            answers.append(answer)
        groups.append({"prompt": str(samples[0]["prompt"]), "answers": answers})

    excess = max(len(groups) * len(names) / MOST_COMPLETIONS, len(json.dumps(groups)) / MOST_CHARACTERS)
    every = math.ceil(excess * shares)
    kept = [group for number, group in enumerate(groups) if number % every == 0 or (number, names[0]) in views]
    note = f"On {prompts_text(run.evaluation)}, at temperature {run.evaluation['temperature']}."
    if len(kept) < len(groups):
        note += f" To keep this page small, it holds the first few and one in {every} of the others."
    pairs = _before_and_after(run)
    choices: list[list[int | None]] = [list(map(names.index, pair)) for pair in pairs]
    compared = {name for pair in pairs for name in pair}
    choices += [[None, at] for at, name in enumerate(names) if name not in (*compared, REFERENCES)]
    return {
        "name": run.evaluated_in,
        "note": note,
        "policies": list(map(run.title, names)),
        "choices": choices,  # each is the start, if there is one, and the policy
        "references": names.index(REFERENCES) if REFERENCES in names else None,
        "rewards": [[name, direction_of(run.evaluation, name) or 1] for name in _reward_names(kept)],
        "groups": kept,
    }


def _before_and_after(run: Results) -> list[tuple[str, str]]:
    """The last policy first. The baseline's rivals follow, each with its own start if that was evaluated."""
    pairs = [pair for pair in reversed(run.contrasts) if not run.is_rival(pair[1])]
    return pairs + [(start, name) for name in run.policies if run.is_rival(name) and (start := run.own_start(name))]


def rollouts(run: Results, excerpts: Mapping[str, Excerpt]) -> list[Row]:
    """For each online stage, its groups of episodes."""
    stages = []
    for name, excerpt in excerpts.items():
        groups = []
        for _, members in groupby(excerpt.episodes, itemgetter("group")):
            first, *_ = episodes = list(members)
            answers = [_answer(episode, "completion") for episode in episodes]
            groups.append({"step": first["step"], "prompt": str(chat_or_text(first)["prompt"]), "answers": answers})
        if groups:
            note = _thinning_text(excerpt)
            if kept := run.stages.get(name, {}).get("kept_step"):
                note += f" The policy that was kept is that of step {kept}."
            stages.append({"name": run.title(name), "note": note, "rewards": _reward_names(groups), "groups": groups})
    return stages


def _thinning_text(excerpt: Excerpt) -> str:
    shown = counted(len(excerpt.episodes), "episode")
    if excerpt.keep_every == 1:
        return f"These are all {shown} that were saved."
    return (
        f"These are {shown} of the {excerpt.saved:,} that were saved: all the completions of one prompt in "
        f"{excerpt.keep_every}, evenly over the run. Run.episodes gives the rest."
    )


def _reward_names(groups: Sequence[Row]) -> list[str]:
    names = (name for group in groups for answer in group["answers"] for name, _ in answer["values"])
    return list(dict.fromkeys(names))


def _answer(row: Row, key: str) -> Row:
    """`key` is that of its text."""
    values = ({TOTAL: row["score"]} if "score" in row else {}) | row.get("rewards", {})
    notes = [counted(row["tokens"], "token")]
    if row.get("kl") is not None:
        notes.append(f"KL {row['kl']:.1f}")
    if not row["ended"]:
        notes.append("did not end, and counts as the worst" if "floored" in row else "did not end")
    notes += [f"a call failed: {kind.replace('_', ' ')}" for kind in row.get("failures", ())]
    answer = {
        "turns": list(map(_turn, row.get("messages") or [{"role": "assistant", "content": row[key]}])),
        "values": [[name, _rounded(value)] for name, value in values.items()],
        "notes": notes,
    }
    if criteria := [verdict for own in row.get("verdicts", {}).values() for verdict in own]:
        answer["criteria"] = [
            {"text": one["text"] or one["name"], "weight": one["weight"], "value": _rounded(one["value"])}
            | {"reply": one["reply"] or ""}
            for one in criteria
        ]
    return answer


def _turn(message: Row) -> Row:
    thoughts = "".join(f"<think>{message[key]}</think>" for key in REASONING_KEYS if message.get(key))
    turn: Row = {"role": message["role"], "text": thoughts + _as_text(message.get("content") or "")}
    if calls := [call.get("function", call) for call in message.get("tool_calls") or ()]:
        turn["calls"] = [f"{call.get('name')}({_as_text(call.get('arguments', ''))})" for call in calls]
    return turn


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _token_view(view: Row) -> Row:
    outputs = {kind: list(map(_rounded, view[kind])) for kind in ("scores", "values") if kind in view}
    return {"view": {"tokens": view["tokens"], **outputs}} if outputs else {}


def _rounded(value: float | None) -> float | None:
    """A browser's JSON has no NaN."""
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
