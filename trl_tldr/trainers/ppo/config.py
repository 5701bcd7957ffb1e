"""PPO's settings. Saved runs hold a pickle of this class, so it stays in this module."""

from dataclasses import dataclass
from typing import Any, ClassVar

from trl_tldr.trainers.config import CommonConfig, option
from trl_tldr.trainers.online.config import OnlineConfig


@dataclass
class PPOConfig(OnlineConfig):
    """TRL 1.12's `PPOConfig`, with the paper's details as further fields. `PPOConfig.paper()` turns them on.

    A step is one rollout: for `max_steps`, every interval, the learning-rate schedule and checkpoint names. An episode
    is one response, and batch sizes count episodes.
    """

    sft_model_path: str = option("EleutherAI/pythia-160m", "For scripts: where the policy is loaded from.")
    reward_model_path: str = option("EleutherAI/pythia-160m", "For scripts: where the reward model is loaded from.")
    dataset_num_proc: int | None = option(None, "For scripts: processes that prepare the data.")

    PAPER: ClassVar[dict[str, Any]] = CommonConfig.PAPER | {
        "lr_scheduler_type": "linear",
        "total_episodes": 1_000_000,
        "global_batch_size": 512,
        "per_device_train_batch_size": 16,
        "local_rollout_forward_batch_size": 512,
        "stop_token": "eos",
        "missing_eos_score": -1.0,
        "value_init": "reward",
        "whitening_variance": "population",
        "whitening_scope": "global",
        "loss_average": "minibatch",
    }
