"""The `eval` stage: sample from each policy, measure, and save the rows behind every figure."""

from typing import Any

from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import length_audit
from trl_tldr.audits.reward_model import padding_gap
from trl_tldr.data.loading import has_news_split
from trl_tldr.data.sources import NEWS_SPLIT
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.figures import Row, accuracy, policy_figures, rouge
from trl_tldr.evaluation.generation import generate_summaries, summary_rows
from trl_tldr.evaluation.likelihood import completion_logprobs, kl_to_reference
from trl_tldr.evaluation.token_views import outputs_by_token, padding_gaps, token_texts
from trl_tldr.models.devices import placed
from trl_tldr.models.inspection import bare
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.context import Context
from trl_tldr.pipeline.folder import EVAL_ROWS
from trl_tldr.pipeline.judging import judge_samples
from trl_tldr.pipeline.optimization import draws_pool, measure_optimization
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
    sources, config = evaluated_sources(context, models), stage.config
    if PartialState().is_main_process:
        _remove_old_rows(context)
    samples: dict[str, list[Row]] = {}
    judged: list[Row] = []
    pool: list[Row] = []
    if "summaries" in sources:
        posts, figures["data"]["summaries"] = context.rows(stage, "summaries", "validation")
        samples, further = _sample_rows(context, config, posts, models)
        for name, rows in samples.items():
            context.save_rows(f"samples-{name}", rows)
            figures["policies"][name] = policy_figures(rows, None if name == "sft" else samples.get("sft"))
        figures |= {"posts": len(posts), "temperature": config.temperature} | further
        if config.pool_size and draws_pool(models):
            pool, figures["overoptimization"] = measure_optimization(context, config, posts)
    if "comparisons" in sources:
        pairs, figures["data"]["comparisons"] = context.rows(stage, "comparisons", "validation")
        judged = _pair_rows(context, config, pairs, _predictors(models), "pairs")
        figures["preferences"], figures["pairs"] = _accuracies(judged, models), len(pairs)
        if reads_news(context):
            pairs, figures["data"]["cnndm"] = context.rows(stage, "comparisons", NEWS_SPLIT)
            news = _pair_rows(context, config, pairs, _predictors(models), "pairs-cnndm")
            figures["cnndm_preferences"] = _accuracies(news, models)
    figures["length"] = length_audit(
        {f"samples-{name}": rows for name, rows in samples.items()} | {"pairs": judged, "pool": pool}
    )
    if config.judges:
        context.release_models()
        figures["judge"] = judge_samples(context, config, samples, pool)
    return figures


def reads_news(context: Context) -> bool:
    return bool(context.stages["eval"].config.cnndm_query_length) and has_news_split(
        str(context.recipe.data.comparisons)
    )


def _remove_old_rows(context: Context) -> None:
    """Those of an earlier evaluation would pass for this one's. The judge's saved calls hold for any."""
    for name in EVAL_ROWS:
        (context.folder.path / f"eval/{name}.jsonl").unlink(missing_ok=True)


def _accuracies(rows: list[Row], models: list[str]) -> dict[str, Any]:
    return {name: accuracy(rows, name) for name in _predictors(models)} | {"longer_wins": accuracy(rows, "tokens")}


def _predictors(models: list[str]) -> list[str]:
    return [name for name, needs in (("reward", {"reward"}), ("dpo", {"sft", "dpo"})) if needs <= set(models)]


def _sample_rows(
    context: Context, config: EvalConfig, posts: Dataset, models: list[str]
) -> tuple[dict[str, list[Row]], dict[str, Any]]:
    """Each policy's rows, and the figures that only a loaded model gives."""
    device, tokenizer, cap = PartialState().device, context.tokenizer, config.max_tokens_per_pass
    references = Sequences.of(posts["prompt_ids"], posts["completion_ids"])
    sequences, divergences, further = {"reference": references}, {}, dict[str, Any]()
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
        further["parameters"] = _parameters(policy)
        del policy
    del sft

    texts = list(posts.select_columns(["prompt", "completion"]))
    samples = {name: summary_rows(texts, part, tokenizer) for name, part in sequences.items()}
    for name, rows in samples.items():
        for number, row in enumerate(rows):
            row |= {} if name == "reference" else rouge(row["reference"], row["summary"])
            row |= {"kl": divergences[name][number]} if name in divergences else {}

    shown = {name: part.select(range(min(config.shown_posts, len(part)))) for name, part in sequences.items()}
    views = [
        {"post": post, "policy": name, "tokens": token_texts(tokenizer, tokens)}
        for name, part in shown.items()
        for post, tokens in enumerate(part.completions)
    ]

    def add_view(key: str, scorer: Any) -> None:
        for view, outputs in zip(views, outputs_by_token(scorer, _joined(shown), cap), strict=True):
            view[key] = outputs

    if "reward" in models:
        reward_model = placed(context.reward_model(), device)
        scores = score_all(reward_model, _joined(sequences), cap, "Scoring summaries")
        for row, score in zip((row for rows in samples.values() for row in rows), scores, strict=True):
            row["score"] = score
        add_view("scores", reward_model)
        further["padding_gap"] = padding_gap(padding_gaps(reward_model, shown["reference"]))
        del reward_model
    if "ppo" in models and (critic := context.critic()) is not None:
        add_view("values", placed(critic, device))
    context.save_rows("tokens", views)
    return samples, further


def _joined(sequences: dict[str, Sequences]) -> Sequences:
    """So that a post is computed once for all its summaries."""
    return sum(sequences.values(), Sequences([], []))


def _parameters(policy: Any) -> int:
    return bare(policy).num_parameters() - sum(w.numel() for name, w in policy.named_parameters() if "lora_" in name)


def _pair_rows(context: Context, config: EvalConfig, pairs: Dataset, predictors: list[str], file: str) -> list[Row]:
    """Saves them too. Each figure in a row is `[chosen, rejected]`."""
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
    rows = [
        pair | {"post": posts[prompts[i]]} | {name: values[i :: len(pairs)] for name, values in columns.items()}
        for i, pair in enumerate(described)
    ]
    context.save_rows(file, rows)
    return rows
