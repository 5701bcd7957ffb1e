"""The rows and settings that both sides of each comparison train on."""

import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from arithmetic import Group

RESPONSES_PER_PROMPT = 8


@dataclass(frozen=True)
class Workload:
    stage: str
    rows: list[dict[str, Any]]
    settings: dict[str, Any]  # for both sides
    variants: dict[str, dict[str, Any]]  # ours: each compared with the same run of TRL


def by_post(rows: Any) -> list[list[dict[str, Any]]]:
    """Posts in a fixed random order, each with its rows."""
    posts = defaultdict(list)
    for row in rows:
        posts[row["prompt"]].append(row)
    return random.Random(0).sample(list(posts.values()), len(posts))


def workloads(summaries: Any, comparisons: Any, batch: int, episodes: int) -> list[Workload]:
    posts = [rows[0] for rows in by_post(summaries)]
    texts = [{"prompt": row["prompt"], "completion": row["completion"]} for row in posts[:batch]]
    pairs = [{k: row[k] for k in ("prompt", "chosen", "rejected")} for rows in by_post(comparisons) for row in rows]
    pair_variants: dict[str, dict[str, Any]] = {"same maths": {}, "grouped": {"group_by_prompt": True}}
    prompts = [{"input_ids": row["prompt_ids"]} for row in posts[:episodes]]
    few = prompts[: episodes // RESPONSES_PER_PROMPT]
    ppo = {"stop_token": "eos", "total_episodes": episodes, "num_sample_generations": 0}
    grouped = {"num_generations": RESPONSES_PER_PROMPT, "rows": few}
    return [
        Workload("sft", texts, {}, {"same maths": {}}),
        Workload("reward", pairs[:batch], {}, pair_variants),
        Workload("dpo", pairs[:batch], {}, pair_variants),
        Workload("ppo", prompts, ppo, {"same maths": {}}),
        Workload("ppo", few * RESPONSES_PER_PROMPT, ppo, {"grouped": grouped}),
    ]


def token_groups(stage: str, variant: str, summaries: Any, comparisons: Any) -> list[Group]:
    """The whole training set as our passes would see it. PPO's responses are taken to be as long as the references."""
    if stage in ("sft", "ppo"):
        count = RESPONSES_PER_PROMPT if variant == "grouped" else 1
        lengths = ((len(row["prompt_ids"]), [len(row["completion_ids"])] * count) for row in summaries)
        return [Group(prompt, completions, completions) for prompt, completions in lengths]
    groups = []
    for rows in by_post(comparisons) if variant == "grouped" else ([row] for row in comparisons):
        every = [tuple(row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
        groups.append(Group(len(rows[0]["prompt_ids"]), list(map(len, set(every))), list(map(len, every))))
    return groups
