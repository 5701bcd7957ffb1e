"""`trl_tldr plan` beside the measured peak of each stage of a short run. See docs/memory.md."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

MODELS = ["EleutherAI/pythia-70m", "EleutherAI/pythia-160m", "EleutherAI/pythia-410m-deduped"]
MODES = {"full": {}, "lora": {"lora": {"r": 16}}, "8bit": {"quantization": "8bit"}, "4bit": {"quantization": "4bit"}}
LIMITS = {"max_query_length": 384, "max_completion_length": 53, "max_comparison_length": 53}
# Two steps of two passes, so that a pass meets both the gradients and the optimizer's state.
SHORT_RUN = {
    "extends": "pythia-410m",
    "trainer": {"max_steps": 2, "global_batch_size": 2, "save_strategy": "no", "disable_tqdm": True},
    "reward": {"group_by_prompt": False},
    "dpo": {"group_by_prompt": False},
    "ppo": {"global_batch_size": 4, "num_generations": 2, "num_ppo_epochs": 1, "max_tokens_per_pass": 512},
    "eval": {"batch_size": 2, "max_tokens_per_pass": 512},
}
SHORT_RUN["ppo"] |= {"num_sample_generations": 0, "response_length": 24}
SHORT_RUN["eval"] |= {"response_length": 24}


def write_longest_rows(options: argparse.Namespace) -> dict[str, str]:
    """A long run meets rows that fill the limits, and those set its peak."""
    from transformers import AutoTokenizer

    from trl_tldr import DataConfig, load_comparisons, load_completions

    tokenizer = AutoTokenizer.from_pretrained(options.models[0])
    data, folders = DataConfig(options.summaries, options.comparisons, max_query_length=LIMITS["max_query_length"]), {}
    for name, load, sides in (
        ("summaries", load_completions, ["completion"]),
        ("comparisons", load_comparisons, ["chosen", "rejected"]),
    ):
        rows = load(data, tokenizer, "train")[0]
        rows = [
            row for row in rows if max(len(row[f"{side}_ids"]) for side in sides) <= LIMITS["max_completion_length"]
        ]
        rows.sort(key=lambda row: sum(len(row[f"{part}_ids"]) for part in ("prompt", *sides)))
        longest = list({row["prompt"]: row for row in rows}.values())[-6:]
        folders[name] = str(options.work / name)
        Path(folders[name]).mkdir(parents=True, exist_ok=True)
        for split, part in (("train", longest[:4]), ("validation", longest[4:])):
            lines = (json.dumps({key: row[key] for key in ("prompt", *sides)}) + "\n" for row in part)
            Path(folders[name], f"{split}.jsonl").write_text("".join(lines))
    return folders


def measure_stages(recipe: str) -> None:
    """Run in this process, and print each stage's peak above what the libraries take once imported."""
    from trl_tldr.libraries import load_libraries

    load_libraries()
    import bitsandbytes  # noqa: F401
    import torch

    from trl_tldr.cli import main
    from trl_tldr.pipeline.context.context import Context

    def resident(key: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])

    @contextmanager
    def measured(context: Context, stage: Any, working_on: Any = Context.working_on) -> Iterator[None]:
        with working_on(context, stage):  # the runner has reset the peak
            yield
            peak = torch.cuda.max_memory_reserved() if on_gpu else resident("VmHWM") - interpreter
            peaks[stage.name] = peak / 2**30

    interpreter, on_gpu, peaks = resident("VmRSS"), torch.cuda.is_available(), {}
    Context.working_on = measured
    if status := main(["run", recipe]):
        sys.exit(status)
    print(json.dumps(peaks))


def last_json(*arguments: object) -> Any:
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    return json.loads(process.stdout.splitlines()[-1]) if process.returncode == 0 else sys.exit(process.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", required=True, help="as a recipe's data.completions")
    parser.add_argument("--comparisons", required=True, help="as a recipe's data.comparisons")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["full", "lora", "8bit"])
    parser.add_argument("--no-checkpointing", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark-plan"))
    options = parser.parse_args()
    base = SHORT_RUN | {"data": write_longest_rows(options) | LIMITS, "output_dir": str(options.work / "run")}
    base["trainer"] |= {"gradient_checkpointing": not options.no_checkpointing}

    print("| Model | Mode | sft | reward | ppo | dpo | eval | Whole run |\n|---|---|---|---|---|---|---|---|")
    for model, mode in ((model, mode) for model in options.models for mode in options.modes):
        recipe = options.work / f"{Path(model).name}-{mode}.yaml"
        recipe.write_text(yaml.safe_dump(base | {"model": model} | MODES[mode]))
        shutil.rmtree(base["output_dir"], ignore_errors=True)
        peaks, plan = last_json(__file__, "--measure", recipe), last_json("-m", "trl_tldr", "plan", recipe, "--json")
        recipe.with_suffix(".json").write_text(json.dumps(peaks))
        pairs = [(plan["stages"][name]["peak_gib"], peak) for name, peak in peaks.items()]
        pairs.append((plan["peak_gib"], max(peaks.values())))
        cells = " | ".join(f"{peak:.2f}, {planned / peak - 1:+.0%}" for planned, peak in pairs)
        print(f"| {Path(model).name} | {mode} | {cells} |", flush=True)


if __name__ == "__main__":
    measure_stages(sys.argv[2]) if sys.argv[1:2] == ["--measure"] else main()
