"""The kinds of stage: one table, which recipes, the runner, the plan, cards and reports all read. Loads no torch.

A kind's code is the class `STAGE` in `pipeline/stages/KIND.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from trl_tldr.errors import UserError

Product = Literal["policy", "samples", "reward model", "judge", "comparisons", "figures"]


@dataclass(frozen=True)
class Kind:
    """
    Args:
        title: What reports call a stage that is named after its kind.
        makes: What later stages and the evaluation can take from it. `samples` is a policy without weights of its own.
        card: What a model card calls the model. A kind without one trains nothing.
        curves: The logged figures that the report plots against `clock`, each with its caption.
        predictor: What reports call it as a judge of comparisons, if it is one.
    """

    title: str
    makes: Product
    purpose: str = ""  # of the command that runs it alone
    card: str | None = None
    curves: tuple[tuple[str, str], ...] = ()
    clock: str = "step"
    predictor: str | None = None

    @property
    def trains(self) -> bool:
        return self.card is not None

    @property
    def is_online(self) -> bool:
        return self.clock == "episode"

    @property
    def answers(self) -> bool:
        return self.makes in ("policy", "samples")


ONLINE_CURVES = (
    ("objective/scores", "score"),
    ("objective/kl", "KL to its reference"),
    ("objective/rlhf_reward", "RLHF reward"),
    ("response/length", "tokens in a response"),
    ("response/eos_rate", "responses that end"),
    ("tools/call_frequency", "tool calls in an episode"),
    ("tools/failure_frequency", "calls that fail"),
    ("policy/entropy_avg", "entropy"),
    ("loss/value_avg", "value loss"),
    ("policy/clipfrac_avg", "clip fraction"),
)

KINDS = {
    "sft": Kind(
        "SFT",
        "policy",
        "fine-tune the base model on reference responses",
        card="A language model after supervised fine-tuning",
        curves=(("loss", "loss"),),
    ),
    "reward": Kind(
        "Reward model",
        "reward model",
        "train the reward model on comparisons",
        card="A reward model, trained on comparisons",
        curves=(("loss", "loss"),),
        predictor="{}",
    ),
    "ppo": Kind(
        "PPO",
        "policy",
        "optimise the policy against the rewards",
        card="A policy trained with {} on its own responses",
        curves=ONLINE_CURVES,
        clock="episode",
    ),
    "dpo": Kind(
        "DPO",
        "policy",
        "optimise the policy on comparisons directly",
        card="A policy trained with DPO on comparisons",
        curves=(("rewards/accuracies", "accuracy on its batches"),),
        predictor="{}'s implicit reward",
    ),
    "kto": Kind(
        "KTO",
        "policy",
        card="A policy trained with KTO on responses marked good or bad",
        curves=(("loss", "loss"), ("rewards/margins", "good over bad responses' reward")),
        predictor="{}'s implicit reward",
    ),
    "judge": Kind(
        "Judge",
        "judge",
        card="A judge that compares two responses, trained on comparisons",
        curves=(("loss", "loss"),),
    ),
    "original": Kind("Original model", "policy"),
    "policy": Kind("Policy", "policy"),
    "best_of_n": Kind("Best-of-n", "samples"),
    "label": Kind("Label", "comparisons"),
    "eval": Kind("Evaluation", "figures", "sample from each policy and print the figures"),
}

# Every recipe has these stages, each of the kind of its name. Other stages refer to two of them by default.
STANDARD_STAGES = ("sft", "reward", "ppo", "dpo", "eval")
DEFAULT_START, DEFAULT_REWARD, DEFAULT_EVALUATION = "sft", "reward", "eval"
RECIPE_FILE = "recipe.yaml"  # in a run folder
RECORD_FILE = "stage.json"  # in the folder of a stage that has started
DRAFTS_FOLDER = ".drafts"  # in a run folder, for stages whose earlier result still stands
ORIGINAL = "original"  # the default start of a run without SFT
REFERENCES = "reference"  # stands among the policies for the data's own answers
AS_IT_IS = "baseline"  # the variant of a sweep that changes nothing


def kinds_in(saved_recipe: Mapping[str, Any]) -> dict[str, Kind]:
    """Each stage's kind, from the recipe.yaml of a run."""
    named = {name: keys.get("kind", name) for name, keys in saved_recipe.items() if isinstance(keys, dict)}
    return {name: KINDS[kind] for name, kind in named.items() if kind in KINDS}


def title_of(name: str) -> str:
    """A stage goes by the name that the user gave it."""
    return KINDS[name].title if name in KINDS else "Reference" if name == REFERENCES else name


def baseline_title(name: str | None) -> str:
    """Of the policy that gains are over, as it stands within a sentence."""
    return "the original model" if name == ORIGINAL else title_of(name or DEFAULT_START)


def method_of(kind: Kind, settings: Mapping[str, Any]) -> str:
    """The algorithm that a stage with these keys uses."""
    if not kind.is_online or settings.keys().isdisjoint({"advantage_estimator", "loss_type"}):
        return kind.title
    from trl_tldr.objectives.algorithms import algorithm_of  # loads torch

    try:
        return algorithm_of(settings).title
    except UserError:  # a user's own, whose row this process has not seen
        return " with ".join(str(settings[key]) for key in ("advantage_estimator", "loss_type") if key in settings)
