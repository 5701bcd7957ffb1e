"""Pushing a run's models to the Hub, each with a model card."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from trl_tldr.data.config import SOURCES
from trl_tldr.data.sources import hub_id
from trl_tldr.data.templates import PAPER_TEMPLATES
from trl_tldr.errors import UserError
from trl_tldr.fingerprints import content_name
from trl_tldr.kinds import RECIPE_FILE, REFERENCES
from trl_tldr.models.weights.loading import ADAPTER_SCORING_FILE, adapter_config
from trl_tldr.pipeline.context.inputs import require_intact
from trl_tldr.pipeline.recipe.fields import require_known
from trl_tldr.pipeline.recipe.loading import OF_TURNS, load_recipe
from trl_tldr.pipeline.recipe.rewards import public_entries
from trl_tldr.pipeline.recipe.stage import lineage, stages_without_configs
from trl_tldr.pipeline.running.reporting import current_metrics
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.publish.card_files import CARD_FILE, write_card
from trl_tldr.publish.cards import Card
from trl_tldr.publish.repositories import Repository, open_repository
from trl_tldr.publish.uploads import gather, goes_merged, model_files
from trl_tldr.records import Metrics
from trl_tldr.report.collapse import collapse_text
from trl_tldr.report.sentences import own_prompts
from trl_tldr.runs.folder import RunFolder

logger = logging.getLogger(__name__)

ADDRESSES = ("judge_base_url", "vllm_server_base_url", "vllm_server_host")
RATES = ("win_rate", "interval", "lc_win_rate", "judged", "invalid", "decided_by_ending")
EXAMPLE = {"subreddit": "cats", "title": "Noise", "post": "My cat sings all night.", "article": "An article."}


def push_run(
    path: Path, prefix: str | None = None, stages: Sequence[str] | None = None, private: bool | None = None
) -> list[str]:
    """Push each trained model to the repository `PREFIX-STAGE`, and return their ids. The default is the run's name."""
    folder = RunFolder(path)
    if not (path / RECIPE_FILE).is_file():
        raise UserError(f"{path} is not a run folder: it has no {RECIPE_FILE}.")
    known = [name for name, kind in folder.kinds().items() if kind.trains]
    require_known(stages or (), known, "stages: ", f" Choose from {', '.join(known)}.")
    trained = [name for name in known if "steps" in (folder.metrics(name) or {})]
    if absent := [name for name in stages or () if name not in trained] or ([] if trained else ["any"]):
        raise UserError(
            f"{path} has not trained {' or '.join(absent)} stage to its end, so there is no such model to push."
        )
    recipe, chosen = folder.recipe(), stages or trained
    for stage in chosen:  # damaged weights would replace whole ones
        require_intact(folder, stage, with_critic=False)
    asked = {stage: recipe[stage] | ({"hub_model_id": f"{prefix}-{stage}"} if prefix else {}) for stage in chosen}
    repositories = _open_all(folder, asked, private)  # so that a refusal comes before any upload
    return [_push(folder, stage, repository) for stage, repository in repositories.items()]


def repository_of(stage: Stage) -> str:
    """Where a recipe's `push_to_hub` sends the stage's model."""
    return _name(_folder_of(stage), stage.name, stage.values)


def open_repositories(stages: Sequence[Stage]) -> None:
    """Find out before training whether these stages of one run can be pushed."""
    if stages:
        _open_all(_folder_of(stages[0]), {stage.name: stage.values for stage in stages})


def push_stage(folder: RunFolder, stage: str, name: str) -> str:
    return _push(folder, stage, _open(folder, stage, name, folder.recipe()[stage]))


def write_stage_card(folder: RunFolder, stage: str, repository: str | None = None) -> None:
    write_card(folder.path / stage, stage_card(folder, stage, repository).text())


def _folder_of(stage: Stage) -> RunFolder:
    return RunFolder(Path(stage.recipe.output_dir).expanduser())


def _name(folder: RunFolder, stage: str, asked: dict[str, Any]) -> str:
    return asked.get("hub_model_id") or f"{folder.name}-{stage}"


def _open_all(folder: RunFolder, asked: dict[str, Any], private: bool | None = None) -> dict[str, Repository]:
    names = {stage: _name(folder, stage, values) for stage, values in asked.items()}
    _require_distinct(list(names.values()))
    repositories = {stage: _open(folder, stage, name, asked[stage], private) for stage, name in names.items()}
    _require_distinct([repository.id for repository in repositories.values()])  # NAME and OWNER/NAME can be one
    return repositories


def _require_distinct(names: list[str]) -> None:
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"Several stages would push to '{twice}'. Set `hub_model_id` in each stage's own section.")


def _open(folder: RunFolder, stage: str, name: str, asked: dict[str, Any], private: bool | None = None) -> Repository:
    api, is_named = HfApi(), bool(asked.get("hub_model_id"))
    with _explained(stage, name):
        full_name = open_repository(api, name, private or asked.get("hub_private_repo"))
        repository = Repository(api, full_name, folder.path / stage, asked.get("hub_revision"), is_named)
        repository.require_own()
    return repository


def _push(folder: RunFolder, stage: str, repository: Repository) -> str:
    write_stage_card(folder, stage, repository.id)
    place = folder.path / stage
    content = content_name([*model_files(place).values(), place / CARD_FILE], whole=True)
    with _explained(stage, repository.id):
        if repository.is_up_to_date(content):
            logger.info("%s has not changed since it was pushed to %s.", stage, repository.id)
        else:
            repository.upload(gather(place), f"Upload the {stage} model", content)
            logger.info("Pushed %s to %s.", stage, repository.id)
    return repository.id


@contextmanager
def _explained(stage: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # network, access and naming failures share no base class
        raise UserError(
            f"Pushing {stage} to '{name}' failed: {' '.join(str(error).split())} Check the name, the network, and that "
            "`hf auth login` or HF_TOKEN gives write access. The run is intact, and the same command tries again."
        ) from error


def stage_card(folder: RunFolder, stage: str, repository: str | None = None) -> Card:
    """Without a repository, for the stage's own folder."""
    recipe, loaded = folder.recipe(), load_recipe(str(folder.path / RECIPE_FILE))
    # Without their configs, which only the machine that trained them may accept.
    stages = stages_without_configs(loaded)
    metrics, earlier = folder.metrics(stage) or {}, [stages[name] for name in lineage(stages, [stage])]
    adapter = adapter_config(str(folder.path / stage))
    base = adapter.base_model_name_or_path if adapter else earlier[0].source or recipe["model"]
    sources = {name: recipe["data"][name] for name in SOURCES if recipe["data"].get(name)}
    sections = {"data": recipe["data"]} | {one.kind_name: one.defaults() | one.values for one in earlier if one.trains}
    data_stats = [metrics["data"].get("train", {}), *metrics["data"].get("labels", {}).values()]
    shown = ("model", "revision", "seed", "lora", "quantization", "rewards", "reward_weights", *OF_TURNS)
    top = {key: recipe[key] for key in shown if recipe.get(key)}
    evaluation = next((current_metrics(folder)[name] for name in folder.evaluations()), {})
    template = recipe["data"]["template"] is None and PAPER_TEMPLATES.get(metrics.get("prompt_field", ""))
    return Card(
        kind=stages[stage].kind_name,
        source=repository or f"{folder.path.resolve().name}/{stage}",
        base_model=base,
        data=sources | {"training_rows": sum(stats.get("used", 0) for stats in data_stats)},
        recipe=_public(top) | {"data": recipe["data"]} | {one.name: _public(recipe[one.name]) for one in earlier},
        settings={f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()},
        results=_results(stage, metrics, evaluation),
        is_adapter=adapter is not None and not (repository and goes_merged(base)),
        quantization=recipe.get("quantization"),
        model_config=_model_config(folder.path / stage, stages[stage], adapter is not None),
        prompt=template.format(**EXAMPLE) if template else recipe["data"]["template"] or Card.prompt,
        is_chat=metrics.get("is_chat", False),
        system_prompt=loaded.data.system_prompt,
        response_length=loaded.response_length or Card.response_length,
        datasets=[hub_id(name) for key in sources for name in loaded.data.sources(key)],
    )


def _public(section: dict[str, Any]) -> dict[str, Any]:
    """A judge's address may be private, or hold a key."""
    kept = {key: value for key, value in section.items() if key not in ADDRESSES}
    for key in filter(kept.get, ("guard_reward_model", "revise")):
        [kept[key]] = public_entries([kept[key]])
    return kept | ({"rewards": public_entries(kept["rewards"])} if kept.get("rewards") else {})


def _model_config(path: Path, stage: Stage, is_adapter: bool) -> dict[str, Any]:
    """An adapter has no config.json. One that scores keeps the keys about that in a file of their own."""
    if is_adapter and stage.kind.answers:
        return {}
    file = path / (ADAPTER_SCORING_FILE if is_adapter else "config.json")
    return json.loads(file.read_text(encoding="utf-8"))


def _results(stage: str, metrics: Metrics, evaluation: Metrics) -> Metrics:
    results: Metrics = {
        "training": {key: metrics[key] for key in ("steps", "episodes", "summary_loss_after", "card") if key in metrics}
    }
    if stage in evaluation.get("collapsed", ()):
        results = {"warning": collapse_text("This model", evaluation["policies"][stage]["collapse"])} | results
    if stage in evaluation.get("policies", ()):
        results |= _verdicts(stage, evaluation["judge"]) if "judge" in evaluation else {}
        results["test_samples" if own_prompts(evaluation) else "validation_samples"] = _samples(stage, evaluation)
    if stage in evaluation.get("preferences", ()):
        baseline = {"longer_summary_wins": evaluation["preferences"]["longer_wins"]["accuracy"]}
        results["validation_pairs"] = {"pairs": evaluation["pairs"]} | evaluation["preferences"][stage] | baseline
    return results


def _verdicts(stage: str, judge: Metrics) -> Metrics:
    """Under the name of what the judge compared the stage with."""
    opponent = judge.get("against", REFERENCES)
    if stage in judge["policies"]:
        rates = {key: value for key, value in judge["policies"][stage].items() if key in RATES}
    elif stage in judge.get("withheld", {}).get("policies", ()):
        why = f"is circular: {judge['circular']}" if judge.get("circular") else "failed its check against people"
        rates = {"withheld": f"The judge {why}."}
    else:
        return {}
    title = "against_references" if opponent == REFERENCES else f"against_{opponent}"
    return {title: {"judges": judge["judges"]} | rates}


def _samples(stage: str, evaluation: Metrics) -> Metrics:
    """The metrics, after what a reader must know to understand them."""
    own, baseline = dict(evaluation["policies"][stage]), evaluation.get("baseline")
    own.pop("collapse", None)  # its verdict leads the results
    setting = {
        "prompts": evaluation.get("posts"),
        "test_set": own_prompts(evaluation),
        "never_trained_on": evaluation.get("measures"),
        "compared_with": baseline if baseline != stage else None,
        "scored_by": evaluation.get("scored_by"),
        "lower_is_better": [name for name, sign in evaluation.get("directions", {}).items() if sign < 0],
        "score_of_a_response_that_does_not_end": evaluation.get("floors") if own["eos_rate"] < 1 else None,
    }
    return {key: value for key, value in setting.items() if value} | {"temperature": evaluation["temperature"]} | own
