"""A step of GRPO with the calculator, under TRL's import and ours. See docs/speed.md."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from measure import Stopwatch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_tldr.data.chat.layouts import chat_in
from trl_tldr.data.files import rows_in
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.rewards import correct_number
from trl_tldr.tools import calculator

RECIPE = "calculator-cpu"
GROUP, TEMPERATURE = 4, 1.1  # cooler than the recipe, so that both sides write well-formed calls of like length
PRECISIONS = {
    "fp32": (torch.float32, False),
    "autocast": (torch.float32, True),
    "bf16 weights": (torch.bfloat16, False),
}
FIGURES = ("reward", "tools/call_frequency", "completions/mean_length")


def is_right(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    return correct_number(completions, answer, tolerance=1e-4)


def one_step(package: str, precision: str, micro_batch: int, options: argparse.Namespace) -> dict[str, float]:
    library, recipe, (dtype, autocasts) = import_module(package), load_recipe(RECIPE), PRECISIONS[precision]
    rl, system = recipe.sections["rl"], {"system": recipe.data.system_prompt}
    problems = [row for _, row in rows_in(options.problems, ())][: options.episodes // GROUP]
    rows = [
        {"prompt": chat_in(system, [{"role": "user", "content": row["question"]}]).messages, "answer": row["answer"]}
        for row in problems
    ]
    with tempfile.TemporaryDirectory() as scratch:
        args = library.GRPOConfig(
            output_dir=scratch,
            max_steps=1,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=options.episodes // micro_batch,
            num_generations=GROUP,
            max_completion_length=rl["response_length"],
            max_tool_calling_iterations=int(recipe.max_turns or 1) - 1,
            temperature=TEMPERATURE,
            bf16=autocasts,
            use_cpu=not torch.cuda.is_available(),
            gradient_checkpointing=False,
            logging_steps=1,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = library.GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype),
            reward_funcs=is_right,
            args=args,
            train_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(options.model, padding_side="left"),
            tools=[calculator],
            callbacks=[stopwatch := Stopwatch()],
        )
        trainer.train()
    return {"seconds": stopwatch.seconds} | {name: trainer.state.log_history[0][name] for name in FIGURES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help=f"the sft stage of a run of {RECIPE}")
    parser.add_argument("--problems", type=Path, required=True, help="a file with `question` and `answer`")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS), help="to try")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=[8, 32], help="to try for TRL")
    options = parser.parse_args()

    jobs = [("trl", *setting) for setting in product(options.precisions, options.micro_batches)]
    jobs.append(("trl_tldr", "autocast" if "autocast" in options.precisions else "fp32", options.micro_batches[-1]))
    results = {}
    for job in jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[job] = process.submit(one_step, *job, options).result()

    best = min(results[job]["seconds"] for job in jobs[:-1])
    print(f"| Package | Precision | Micro-batch | Seconds | Speed over TRL's best | {' | '.join(FIGURES)} |")
    for job, result in results.items():
        cells = [*job, f"{result['seconds']:.1f}", f"{best / result['seconds']:.2f}×"]
        print("| " + " | ".join([*map(str, cells), *(f"{result[name]:.2f}" for name in FIGURES)]) + " |")


if __name__ == "__main__":
    main()
