"""The `eval` stage: sample from each policy, measure, and save the rows behind every figure."""

import json
from typing import Any

from accelerate import PartialState
from datasets import Dataset

from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.figures import Row, accuracy, policy_figures, rouge
from trl_tldr.evaluation.generation import generate_summaries
from trl_tldr.evaluation.likelihood import completion_logprobs, kl_to_reference
from trl_tldr.models.devices import placed
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.context import Context
from trl_tldr.pipeline.recipe import TRAINING_STAGES
from trl_tldr.pipeline.settings import Stage

POLICIES = ("sft", "ppo", "dpo")


def evaluated_sources(context: Context, models: list[str]) -> list[str]:
    """The data on which these stages' models can be evaluated, as far as the recipe names it."""
    wanted = {"summaries": any(name in models for name in POLICIES), "comparisons": bool(_predictors(models))}
    return [source for source, is_wanted in wanted.items() if is_wanted and getattr(context.recipe.data, source)]


def evaluate(context: Context, stage: Stage) -> dict[str, Any]:
    models = [name for name in TRAINING_STAGES if context.has_model(name)]
    figures: dict[str, Any] = {"models": models, "policies": {}, "preferences": {}, "data": {}}
    sources = evaluated_sources(context, models)
    if "summaries" in sources:
        posts, figures["data"]["summaries"] = context.rows(stage, "summaries", "validation")
        samples = _sample_rows(context, stage.config, posts, models)
        for name, rows in samples.items():
            _save_rows(context, f"samples-{name}", rows)
            figures["policies"][name] = policy_figures(rows, None if name == "sft" else samples.get("sft"))
        figures |= {"posts": len(posts), "temperature": stage.config.temperature}
    if "comparisons" in sources:
        pairs, figures["data"]["comparisons"] = context.rows(stage, "comparisons", "validation")
        rows = _pair_rows(context, stage.config, pairs, _predictors(models))
        _save_rows(context, "pairs", rows)
        figures["preferences"] = {name: accuracy(rows, name) for name in _predictors(models)}
        figures["preferences"]["longer_wins"] = accuracy(rows, "tokens")
        figures["pairs"] = len(pairs)
    return figures


def _predictors(models: list[str]) -> list[str]:
    return [name for name, needs in (("reward", {"reward"}), ("dpo", {"sft", "dpo"})) if needs <= set(models)]


def _sample_rows(context: Context, config: EvalConfig, posts: Dataset, models: list[str]) -> dict[str, list[Row]]:
    device, tokenizer, cap = PartialState().device, context.tokenizer, config.max_tokens_per_pass
    references = Sequences.of(posts["prompt_ids"], posts["completion_ids"])
    sequences, divergences = {"reference": references}, {}
    sft: Any = placed(context.policy("sft"), device) if "sft" in models else None
    for name in (name for name in POLICIES if name in models):
        policy = sft if name == "sft" else placed(context.policy(name), device)
        sequences[name] = generate_summaries(
            policy, references.prompts, tokenizer.eos_token_id, config, context.recipe.seed, f"Sampling {name}"
        )
        if policy is sft:
            divergences[name] = [0.0] * len(references)
        elif sft is not None:
            divergences[name] = kl_to_reference(
                policy, sft, sequences[name], config.kl_temperature, cap, f"KL of {name}"
            )
        del policy
    del sft

    samples: dict[str, list[Row]] = {name: [] for name in sequences}
    for number, post in enumerate(posts.select_columns(["prompt", "completion"])):
        for name, rows in samples.items():
            tokens = sequences[name].completions[number]
            summary = tokenizer.decode(list(tokens), skip_special_tokens=True)
            row = {"prompt": post["prompt"], "reference": post["completion"], "summary": summary}
            row |= {"tokens": len(tokens), "ended": tokens[-1] == tokenizer.eos_token_id}
            row |= {} if name == "reference" else rouge(post["completion"], summary)
            rows.append(row | ({"kl": divergences[name][number]} if name in divergences else {}))

    if "reward" in models:
        everything = sum(sequences.values(), Sequences([], []))  # a post is computed once for all its summaries
        scores = score_all(placed(context.reward_model(), device), everything, cap, "Scoring summaries")
        for row, score in zip((row for rows in samples.values() for row in rows), scores, strict=True):
            row["score"] = score
    return samples


def _pair_rows(context: Context, config: EvalConfig, pairs: Dataset, predictors: list[str]) -> list[Row]:
    """Each figure in a row is `[chosen, rejected]`."""
    device, cap = PartialState().device, config.max_tokens_per_pass
    prompts = [tuple(ids) for ids in pairs["prompt_ids"]]
    sequences = Sequences.of(prompts * 2, [*pairs["chosen_ids"], *pairs["rejected_ids"]])
    columns: dict[str, list[Any]] = {"tokens": sequences.lengths().tolist()}
    if "reward" in predictors:
        columns["reward"] = score_all(placed(context.reward_model(), device), sequences, cap, "Scoring pairs")
    if "dpo" in predictors:
        logprobs = (
            completion_logprobs(placed(context.policy(name), device), sequences, cap, f"Pairs under {name}")
            for name in ("dpo", "sft")
        )
        beta = context.stages["dpo"].config.beta
        columns["dpo"] = [beta * (ours - reference) for ours, reference in zip(*logprobs, strict=True)]

    posts = {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}
    described = pairs.remove_columns(["prompt_ids", "chosen_ids", "rejected_ids"])
    return [
        pair | {"post": posts[prompts[i]]} | {name: values[i :: len(pairs)] for name, values in columns.items()}
        for i, pair in enumerate(described)
    ]


def _save_rows(context: Context, name: str, rows: list[Row]) -> None:
    if PartialState().is_main_process:
        context.folder.write(f"eval/{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
