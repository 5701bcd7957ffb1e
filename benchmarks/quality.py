"""Whether sharing prompts costs quality: grouped batches against the paper's sampling. See docs/speed.md.

Each seed trains with the `pythia-14m` recipe's settings, on one thread, so that CPU seconds compare.
"""

import argparse
import hashlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback, set_seed

from trl_tldr import PPOTrainer, RewardTrainer
from trl_tldr.evaluation.generation import sample_episodes
from trl_tldr.evaluation.likelihood import kl_to_reference
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import load_reward_model
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.stages.base import check_stages
from trl_tldr.rollouts.episode import sequences_of
from trl_tldr.runs.folder import RunFolder

Row = dict[str, Any]


class Observer(TrainerCallback):
    """Counts the CPU seconds of training. After each step, `look` may measure, off the clock, and may end the run."""

    def __init__(self, look: Callable[[int, float], bool] = lambda step, seconds: False) -> None:
        self.look, self.seconds = look, 0.0

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.since = time.process_time()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.seconds += time.process_time() - self.since
        control.should_training_stop |= self.look(state.global_step, self.seconds)
        self.since = time.process_time()


def context_for(options: argparse.Namespace, seed: int, settings: dict[str, Any]) -> Context:
    values = {"data.completions": options.summaries, "data.comparisons": options.comparisons, "seed": seed}
    values |= {"sft.from": options.run / "sft", "reward.from": options.run / "reward", "output_dir": options.work}
    values |= {"trainer.save_strategy": "no", "trainer.disable_tqdm": True} | settings
    recipe = load_recipe("pythia-14m", [f"--{key}={value}" for key, value in values.items()])
    return Context(recipe, check_stages(recipe), RunFolder(options.work))


def train(trainer: Any, observer: Observer) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(observer)
    trainer.train()


def reward_model(options: argparse.Namespace, seed: int, grouped: bool, steps: int = -1) -> Row:
    settings = {"reward.group_by_prompt": grouped, "reward.center_rewards": False, "reward.max_steps": steps}
    context, observer = context_for(options, seed, settings), Observer()
    stage = context.stages["reward"]
    pairs, held_out = (context.data.rows(stage, "comparisons", split)[0] for split in ("train", "validation"))
    set_seed(seed)
    model = load_reward_model(*context.location("sft"), new_head=True)
    trainer = RewardTrainer(model, stage.config, train_dataset=pairs, processing_class=context.tokenizer)
    train(trainer, observer)
    sequences = Sequences.of([*held_out["prompt_ids"]] * 2, [*held_out["chosen_ids"], *held_out["rejected_ids"]])
    chosen, rejected = torch.tensor(score_all(model, sequences, None)).chunk(2)
    accuracy = 100 * (chosen > rejected).double().mean().item()
    return {"steps": trainer.state.global_step, "seconds": observer.seconds, "accuracy": accuracy}


def reward_study(options: argparse.Namespace, seed: int) -> dict[str, Row]:
    """An epoch each way, and the paper's sampling with its schedule shortened to the grouped epoch's time."""
    paper, grouped = reward_model(options, seed, grouped=False), reward_model(options, seed, grouped=True)
    steps = round(paper["steps"] * grouped["seconds"] / paper["seconds"])
    return {"paper": paper, "grouped": grouped, "paper, equal time": reward_model(options, seed, False, steps)}


def policy_metrics(context: Context, trainer: PPOTrainer) -> Row:
    """On the same validation posts and random numbers in every run."""
    config = context.stages["eval"].config
    examples = list(context.data.rows(context.stages["eval"], "completions", "validation")[0])
    examples = examples[: trainer.args.per_device_eval_batch_size]
    policy, cap = trainer.policy_model, config.max_tokens_per_pass
    episodes = sample_episodes(context.task(config), policy, examples, config, 0, None)
    summaries, ended = sequences_of(episodes), [episode.ended for episode in episodes]
    scores = zip(score_all(trainer.reward_model, summaries, cap), ended, strict=True)
    score = fmean(score if has_ended else trainer.args.missing_eos_score for score, has_ended in scores)
    kl = fmean(kl_to_reference(policy, trainer.ref_model, episodes, trainer.args.temperature, cap, None))
    return {"score": score, "kl": kl, "objective": score - trainer.args.kl_coef * kl, "ended": 100 * fmean(ended)}


def policy(options: argparse.Namespace, seed: int, responses: int, time_limit: float = math.inf) -> dict[str, Row]:
    """Figures at `--episodes`, and at the last step within a time limit. The rate is constant, so one run serves."""
    settings = {"ppo.num_generations": responses, "ppo.lr_scheduler_type": "constant", "ppo.num_sample_generations": 0}
    settings |= {"ppo.kl_coef": 0.05}
    settings |= {"ppo.total_episodes": 100 * options.episodes, "ppo.per_device_eval_batch_size": options.posts}
    context, points = context_for(options, seed, settings), {}
    stage = context.stages["ppo"]
    prompts = context.data.rows(stage, "completions", "train")[0]
    trainer = PPOTrainer(
        stage.config, context.tokenizer, context.policy("sft"), None, context.reward_model("reward"), prompts
    )
    name = "paper" if responses == 1 else f"{responses} a prompt"
    names = [name] if time_limit == math.inf else [name, f"{name}, equal time"]

    def look(step: int, seconds: float) -> bool:
        episodes = step * stage.config.batch_size
        due = [name] if episodes == options.episodes else []
        if seconds * (step + 1) / step > time_limit and names[-1] not in points:
            due.append(names[-1])
        if due:
            curve = [[log["objective/kl"], log["objective/scores"]] for log in trainer.state.log_history]  # to plot
            figures = {"episodes": episodes, "seconds": seconds} | policy_metrics(context, trainer)
            points.update(dict.fromkeys(due, figures | {"curve": curve}))
        return points.keys() >= set(names)

    if responses == 1 and seed == options.seeds[0]:
        points["SFT"] = {"episodes": 0, "seconds": 0} | policy_metrics(context, trainer)
    train(trainer, Observer(look))
    return points


def ppo_study(options: argparse.Namespace, seed: int) -> dict[str, Row]:
    points = policy(options, seed, 1)
    for responses in options.responses:
        points |= policy(options, seed, responses, points["paper"]["seconds"])
    return points


def run_study(options: argparse.Namespace, stage: str, seed: int) -> dict[str, Row]:
    """Saved as it ends, so that the same command goes on where it stopped."""
    decisive = {name: value for name, value in vars(options).items() if name not in ("stages", "seeds", "workers")}
    saved = options.work / f"{stage}-{seed}-{hashlib.sha256(repr(decisive).encode()).hexdigest()[:8]}.json"
    if not saved.exists():
        torch.set_num_threads(1)
        saved.write_text(json.dumps({"reward": reward_study, "ppo": ppo_study}[stage](options, seed)))
    return json.loads(saved.read_text())


def print_table(stage: str, studies: list[dict[str, Row]]) -> None:
    arms = defaultdict(list)
    for name, row in (arm for study in studies for arm in study.items()):
        arms[name].append(row)
    columns = [column for column in arms["paper"][0] if column != "curve"]
    print(f"\n| {stage} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, rows in arms.items():
        values = ([row[column] for row in rows] for column in columns)
        cells = (f"{fmean(seeds):.2f}" + (f" ± {stdev(seeds):.2f}" if len(set(seeds)) > 1 else "") for seeds in values)
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a pythia-14m run folder, whose sft and reward models every seed uses")
    parser.add_argument("--summaries", required=True, help="as a recipe's data.completions")
    parser.add_argument("--comparisons", required=True, help="as a recipe's data.comparisons")
    parser.add_argument("--stages", nargs="+", choices=["ppo", "reward"], default=["ppo", "reward"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[55513, 66613, 77713])
    parser.add_argument("--episodes", type=int, default=384, help="of the paper's sampling; a multiple of 32")
    parser.add_argument("--responses", nargs="+", type=int, default=[8], help="for each prompt, in the grouped runs")
    parser.add_argument("--posts", type=int, default=256, help="validation posts that a policy summarises")
    parser.add_argument("--workers", type=int, default=2, help="seeds that train at once")
    parser.add_argument("--work", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()
    if options.episodes < 32 or options.episodes % 32 or min(options.responses) < 2:
        parser.error("--episodes must be a multiple of 32, and --responses above 1")
    options.work.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        jobs = {s: [pool.submit(run_study, options, s, seed) for seed in options.seeds] for s in options.stages}
        for stage, studies in jobs.items():
            print_table(stage, [study.result() for study in studies])


if __name__ == "__main__":
    main()
