"""TRL's GRPO interface, on the online loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import trl

from trl_tldr.errors import UserError
from trl_tldr.rollouts.activity import TOOL_TIMEOUT
from trl_tldr.trainers.config import option
from trl_tldr.trainers.front_end.config import SHARED_FIELDS, FrontEndConfig
from trl_tldr.trainers.front_end.trainer import FrontEndTrainer

# TRL's values, each with the loop's.
ESTIMATORS = {"group": "grpo", "batch": "batch_grpo", "none": "dr_grpo"}
AVERAGES = {"dapo": "minibatch", "grpo": "sequence", "bnpo": "micro_batch", "dr_grpo": "constant", "cispo": "minibatch"}
LOSSES = {"token": "clipped", "sequence": "gspo"}
CISPO_CAP = 5.0


@dataclass
class GRPOConfig(FrontEndConfig, trl.GRPOConfig):
    """TRL's `GRPOConfig`. A field that `GRPOTrainer` does not honour is refused."""

    tool_timeout: float | None = option(TOOL_TIMEOUT, "Seconds after which a tool or an environment is given up on.")

    TITLE: ClassVar[str] = "GRPO"
    TRL_CONFIG: ClassVar[Any] = trl.GRPOConfig
    HONOURED: ClassVar[tuple[str, ...]] = (
        *SHARED_FIELDS,
        *("loss_type", "scale_rewards", "importance_sampling_level", "use_bias_correction_kl"),
        "max_tool_calling_iterations",
        "vllm_importance_sampling_cap",  # which TRL turns into its newer name
    )

    def _check_values(self) -> None:
        super()._check_values()
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards: str = "group" if self.scale_rewards else "none"
        tables = {"scale_rewards": ESTIMATORS, "loss_type": AVERAGES, "importance_sampling_level": LOSSES}
        for name, table in tables.items():
            if (value := getattr(self, name)) not in table:
                choices = ", ".join(map(repr, table))
                raise UserError(f"`{name}` is {value!r}, but trl_tldr's GRPO supports only {choices}.")
        self.require_between(0, math.inf, "max_tool_calling_iterations")
        self.require_positive("tool_timeout")
        self.require_needed("beta", "use_bias_correction_kl")
        for name in ("epsilon", "importance_sampling_level"):
            if self.loss_type == "cispo" and self.is_set(name):
                raise UserError(f"The cispo loss caps each token's ratio at `epsilon_high`. Leave `{name}` out.")

    def algorithm_fields(self) -> dict[str, Any]:
        chosen = {
            "advantage_estimator": ESTIMATORS[self.scale_rewards],
            "loss_average": AVERAGES[self.loss_type],
            "kl_in": "loss",
            "max_turns": None if self.max_tool_calling_iterations is None else self.max_tool_calling_iterations + 1,
        }
        if self.loss_type == "cispo":
            return chosen | {
                "loss_type": "cispo",
                "ratio_cap": CISPO_CAP if self.epsilon_high is None else self.epsilon_high,
            }
        loss = LOSSES[self.importance_sampling_level]
        return chosen | {"loss_type": loss, "cliprange": self.epsilon, "cliprange_high": self.epsilon_high}


class GRPOTrainer(FrontEndTrainer):
    """GRPO with the arguments, defaults and metric names of TRL's `GRPOTrainer`. It computes each prompt once.

    ```python
    GRPOTrainer("Qwen/Qwen2.5-0.5B-Instruct", reward_funcs=is_correct, train_dataset=problems).train()
    ```
    """

    CONFIG, TRL_TRAINER = GRPOConfig, trl.GRPOTrainer
    _tag_names = ["trl", "grpo"]  # noqa: RUF012
    _name = "GRPO"

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[..., Any] | None = None,
        environment_factory: Any = None,
    ) -> None:
        super().__init__(
            model=model,
            reward_funcs=reward_funcs,
            args=args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            reward_processing_classes=reward_processing_classes,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
            rollout_func=rollout_func,
            tools=tools,
            environment_factory=environment_factory,
        )
