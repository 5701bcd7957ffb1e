"""Proximal policy optimisation. `trainer.py` holds the loop."""

from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.guard import Guard, GuardLimits
from trl_tldr.trainers.ppo.trainer import PPOTrainer

__all__ = ["Guard", "GuardLimits", "PPOConfig", "PPOTrainer"]
