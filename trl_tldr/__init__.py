"""The whole RLHF recipe for TRL: SFT, reward model, PPO and DPO."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trl_tldr.version import __version__ as __version__

if TYPE_CHECKING:
    from trl_tldr.data import DataConfig, load_comparisons, load_completions
    from trl_tldr.models.weights.adapters import Backbone
    from trl_tldr.models.weights.loading import load_policy, load_reward_model
    from trl_tldr.pipeline.api import run
    from trl_tldr.runs.run import Run
    from trl_tldr.trainers.dpo import DPOConfig, DPOTrainer
    from trl_tldr.trainers.grpo import GRPOConfig, GRPOTrainer
    from trl_tldr.trainers.kto import KTOConfig, KTOTrainer
    from trl_tldr.trainers.ppo.config import PPOConfig
    from trl_tldr.trainers.ppo.guard import Guard, GuardLimits
    from trl_tldr.trainers.ppo.trainer import PPOTrainer
    from trl_tldr.trainers.reward import RewardConfig, RewardTrainer
    from trl_tldr.trainers.rloo import RLOOConfig, RLOOTrainer
    from trl_tldr.trainers.sft import SFTConfig, SFTTrainer

__all__ = [
    "Backbone",
    "DPOConfig",
    "DPOTrainer",
    "DataConfig",
    "GRPOConfig",
    "GRPOTrainer",
    "Guard",
    "GuardLimits",
    "KTOConfig",
    "KTOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "Run",
    "SFTConfig",
    "SFTTrainer",
    "load_comparisons",
    "load_completions",
    "load_policy",
    "load_reward_model",
    "run",
]

# Loaded on first use, so that `import trl_tldr` and `trl_tldr --help` do not wait for torch.
_HOMES = {
    "run": "pipeline.api",
    "Run": "runs.run",
    "DataConfig": "data",
    "load_comparisons": "data",
    "load_completions": "data",
    "Backbone": "models.weights.adapters",
    "load_policy": "models.weights.loading",
    "load_reward_model": "models.weights.loading",
    "SFTConfig": "trainers.sft",
    "SFTTrainer": "trainers.sft",
    "RewardConfig": "trainers.reward",
    "RewardTrainer": "trainers.reward",
    "DPOConfig": "trainers.dpo",
    "DPOTrainer": "trainers.dpo",
    "KTOConfig": "trainers.kto",
    "KTOTrainer": "trainers.kto",
    "Guard": "trainers.ppo.guard",
    "GuardLimits": "trainers.ppo.guard",
    "PPOConfig": "trainers.ppo.config",
    "PPOTrainer": "trainers.ppo.trainer",
    "GRPOConfig": "trainers.grpo",
    "GRPOTrainer": "trainers.grpo",
    "RLOOConfig": "trainers.rloo",
    "RLOOTrainer": "trainers.rloo",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trl_tldr' has no attribute {name!r}")
    return getattr(import_module(f"trl_tldr.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
