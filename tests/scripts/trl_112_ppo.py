"""Runs TRL 1.12's PPO on given responses, and saves what it computed. Needs TRL 1.12 first on the path."""

import inspect
import random
import sys

import tiny
import torch
from transformers import TrainerCallback

SHARED = {"response_length": 6, "learning_rate": 5e-3, "adam_epsilon": 1e-4, "total_episodes": 16}
SHARED |= {"num_sample_generations": 0, "per_device_train_batch_size": 8}
CASES = {
    "defaults": ("gpt_neox", {}),
    "stops": ("gpt_neox", {"stop_token": "eos", "missing_eos_penalty": 1.0}),
    "accumulates": ("gpt2", {"stop_token": "eos", "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}),
    "whitens": ("llama", {"stop_token": "eos", "whiten_rewards": True, "kl_estimator": "k3", "gamma": 0.9, "lam": 0.8}),
    "coefficients": (
        "gpt_neox",
        {"stop_token_id": 0, "kl_coef": 0.3, "cliprange": 0.05, "cliprange_value": 0.1, "vf_coef": 0.7}
        | {"temperature": 1.2, "num_ppo_epochs": 2, "weight_decay": 0.1, "lr_scheduler_type": "cosine"},
    ),
}


def models(architecture):
    return {
        "model": tiny.policy(architecture),
        "ref_model": tiny.policy(architecture, seed=5),
        "reward_model": tiny.scorer(architecture),
        "value_model": tiny.scorer(architecture, seed=2),
    }


def responses_for(generator, count, stops):
    """The first is of full length: 1.12 cuts the batch to its longest response and pays that one a slot early."""
    lengths = [6, 5, 4, 0, *(generator.randint(0, 6) for _ in range(count - 4))] if stops else [6] * count
    return [[*tiny.tokens(generator, length, length), tiny.EOS][:6] for length in lengths]


class Recorder(TrainerCallback):
    def __init__(self):
        self.rollouts = []

    def on_log(self, args, state, control, logs, **_):
        loop = next(frame.frame.f_locals for frame in inspect.stack() if frame.function == "train")
        rollout = {name: loop[name].clone() for name in ("rewards", "advantages", "returns")}
        for name in ("queries", "responses"):
            rollout[name] = [[token for token in row if token != tiny.PAD] for row in loop[name].tolist()]
        self.rollouts.append(rollout | {"logs": dict(logs)})


def run(architecture, settings):
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    generator, recorder = random.Random(0), Recorder()

    def given_responses(policy, queries, _, pad, generation):
        rows = responses_for(generator, len(queries), trainer.stop_token_id is not None)
        joined = torch.cat([queries, queries.new_tensor([row + [pad] * (6 - len(row)) for row in rows])], dim=1)
        return joined, ppo_trainer.forward(policy, joined, pad).logits[:, -7:-1] / generation.temperature

    ppo_trainer.batch_generation = given_responses
    # Three rollouts' worth of prompts: in the last batch of a pass, 1.12 steps after every micro-batch.
    trainer = PPOTrainer(
        PPOConfig(**tiny.QUIET | SHARED | settings),
        tiny.tokenizer(),
        train_dataset=tiny.prompts(24),
        callbacks=[recorder],
        **models(architecture),
    )
    trainer.train()
    weights = {"policy": tiny.weights(trainer.policy_model), "critic": tiny.weights(trainer.value_model)}
    return {"rollouts": recorder.rollouts, **weights}


if __name__ == "__main__":
    import dataclasses

    import trl
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    assert trl.__version__ == "1.12.0", trl.__version__
    own_fields = PPOConfig.__annotations__
    results = {name: run(*case) for name, case in CASES.items()}
    results["fields"] = {spec.name: spec.default for spec in dataclasses.fields(PPOConfig) if spec.name in own_fields}
    results["arguments"] = list(inspect.signature(PPOTrainer.__init__).parameters)
    torch.save(results, sys.argv[1])
