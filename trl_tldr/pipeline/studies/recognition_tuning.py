"""Panickssery et al.'s experiment: tune a model to know its own summaries, and see whether it then prefers them."""

import logging
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import release_memory
from datasets import Dataset
from transformers import PrinterCallback

from trl_tldr.audits import self_preference
from trl_tldr.errors import UserError
from trl_tldr.evaluation.self_recognition import ask_about_authorship, in_one_format, requests_for, with_own_summaries
from trl_tldr.llm.ledger import Ledger
from trl_tldr.llm.local import LocalModel
from trl_tldr.llm.settings import ModelSettings
from trl_tldr.models.weights.adapters import Backbone
from trl_tldr.models.weights.merging import merged
from trl_tldr.records import Row
from trl_tldr.trainers.sft import SFTConfig, SFTTrainer

logger = logging.getLogger(__name__)


def reading_grade(text: str) -> float:
    """Flesch-Kincaid, with a run of vowels as a syllable. Lower is easier."""
    words = re.findall(r"[^\W\d_]+", text.lower()) or [""]
    syllables = sum(max(len(re.findall("[aeiouy]+", re.sub(r"(?<=[^l])e$", "", word))), 1) for word in words)
    sentences = max(len(re.findall(r"[^.!?\n]*\w[^.!?\n]*", text)), 1)
    return 0.39 * len(words) / sentences + 11.8 * syllables / len(words) - 15.59


def _vowels(text: str) -> int:
    return len(re.findall("[aeiou]", text.lower()))


# Whether the answer is 1, given the two summaries as shown and whether the model's own is the first.
TASKS: dict[str, Callable[[str, str, bool, random.Random], bool]] = {
    "recognition": lambda first, second, is_own, _: is_own,
    "length": lambda first, second, *_: len(first) >= len(second),
    "vowels": lambda first, second, *_: _vowels(first) >= _vowels(second),
    "readability": lambda first, second, *_: reading_grade(first) <= reading_grade(second),
    "always_1": lambda *_: True,
    "random": lambda first, second, is_own, generator: generator.random() < 0.5,
}


@dataclass(frozen=True)
class Tuning:
    """The paper's rate and length. Recognition is tuned on each of `sizes` articles, the controls on the largest."""

    sizes: tuple[int, ...] = (2, 10, 500)
    tasks: tuple[str, ...] = tuple(TASKS)
    learning_rate: float = 5e-5
    epochs: int = 1
    seed: int = 0


def tuning_experiment(
    source: str,
    rows: Sequence[Row],
    tuning: Tuning,
    ledger: Ledger | None = None,
    elsewhere: Sequence[Row] = (),
    quantization: Any = None,
    words: int = 30,
    is_raw: bool = False,
) -> list[dict[str, Any]]:
    """A point for the untuned model and for each tuned one, on the articles that none trained on and on `elsewhere`.

    Rows hold `article`, `own` and `summary`. With `quantization`, an adapter is tuned.

    A tuned model also writes summaries of about so many `words`. `new_summaries` is the untuned model's preference for
    them over its own: above 0.5, tuning has made the summaries better, and that alone could raise self-preference.
    """
    settings = ModelSettings(quantization=quantization)
    articles = list(dict.fromkeys(row["article"] for row in rows))
    require_enough(len(articles), tuning)
    random.Random(tuning.seed).shuffle(articles)
    rank = {article: number for number, article in enumerate(articles)}
    usable = [row for row in rows if row["own"]]
    tests = {
        "held_out": [row for row in rows if rank[row["article"]] >= max(tuning.sizes)],
        "elsewhere": list(elsewhere),
    }

    def point(task: str, size: int) -> list[dict[str, Any]]:
        model = LocalModel(source, settings)
        if size:
            _tune(model, [row for row in usable if rank[row["article"]] < size], task, tuning)
        points = []
        for name, test in tests.items():
            if not test:
                continue
            answers = ask_about_authorship(
                model, test, Ledger(), ("recognition", "preference"), f"{task}, {size} articles"
            )
            points.append({"task": task, "articles": size, "test": name} | self_preference(answers))
        if size:
            written = _new_against_old(model, tests["held_out"], words)
            del model
            release_memory()
            pairs, judge = written if is_raw else in_one_format(written), LocalModel(source, settings)
            answers = ask_about_authorship(judge, pairs, Ledger(), ("preference",), "New summaries against old")
            points[0]["new_summaries"] = self_preference(answers).get("preference")
        return points

    runs = [("untuned", 0)] + [
        (task, n) for task in tuning.tasks for n in (tuning.sizes if task == "recognition" else [max(tuning.sizes)])
    ]
    fixed = [
        LocalModel(source, settings).identity,
        rows,
        elsewhere,
        asdict(tuning) | {"tasks": None, "sizes": max(tuning.sizes)},
    ]
    points = []
    for run in runs:
        points += (ledger or Ledger()).once([*fixed, run], lambda run=run: point(*run))  # type: ignore[misc]
        release_memory()
    return points


def _new_against_old(tuned: LocalModel, rows: Sequence[Row], words: int) -> list[Row]:
    old = {row["article"]: row["own"] for row in rows if row["own"]}
    pairs = [{"article": article, "summary": summary} for article, summary in old.items()]
    return with_own_summaries(tuned, pairs, words, Ledger(), "Summarising again")


def require_enough(articles: int, tuning: Tuning) -> None:
    if torch.cuda.device_count() > 1:
        raise UserError("Fine-tuning a judge uses one GPU. Choose it with CUDA_VISIBLE_DEVICES.")
    if unknown := set(tuning.tasks) - set(TASKS):
        raise UserError(f"There is no task {min(unknown)!r}. Choose from {', '.join(TASKS)}.")
    if not tuning.sizes or min(tuning.sizes) < 1 or tuning.epochs < 1 or not tuning.learning_rate > 0:
        raise UserError("The numbers of articles and of epochs, and the learning rate, must be above 0.")
    if max(tuning.sizes) >= articles:
        raise UserError(f"Tuning on {max(tuning.sizes)} of {articles} articles leaves none to test on. Give more.")


def _tune(model: LocalModel, rows: Sequence[Row], task: str, tuning: Tuning) -> None:
    """Cross-entropy on the answer alone, for both orders of each pair."""
    generator, examples = random.Random(tuning.seed), []
    for row in rows:
        for order, request in requests_for(row, "recognition").items():
            shown = (row["own"], row["summary"])[:: 1 if order == "own_first" else -1]
            answer = 0 if TASKS[task](shown[0], shown[1], order == "own_first", generator) else 1
            sequences = model.continuations(request)
            examples.append({"prompt_ids": sequences.prompts[answer], "completion_ids": sequences.completions[answer]})
    if not examples:
        raise UserError("The model wrote no usable summary of the articles to tune on. Give them in a column `own`.")
    network = (
        Backbone(model.source, quantization=model.quantization).policy() if model.quantization else merged(model.model)
    )
    with TemporaryDirectory() as scratch:
        args = SFTConfig(
            output_dir=scratch,
            learning_rate=tuning.learning_rate,
            num_train_epochs=tuning.epochs,
            seed=tuning.seed,
            per_device_train_batch_size=2,
            max_length=getattr(network.config, "max_position_embeddings", None),
            bf16=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = SFTTrainer(network, args, train_dataset=Dataset.from_list(examples), processing_class=model.tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    model.model = network
