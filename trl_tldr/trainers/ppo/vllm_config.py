"""The fields for sampling with vLLM, under the names that TRL's `GRPOConfig` has for them."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

from trl_tldr.errors import UserError
from trl_tldr.models.generation.filters import Filters
from trl_tldr.trainers.config import CommonConfig, option
from trl_tldr.trainers.engines import engine_of

LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to this
WEIGHTS = "vllm_importance_sampling_"
BY_MODE = {
    "server": ("server_base_url", "server_host", "server_port", "server_timeout", "group_port"),
    "colocate": (
        *("gpu_memory_utilization", "max_model_length", "tensor_parallel_size", "enable_sleep_mode", "model_impl"),
    ),
}


@dataclass
class VLLMConfig(CommonConfig):
    use_vllm: bool = option(False, "Sample the rollouts with vLLM.")
    vllm_mode: Literal["colocate", "server"] = option("colocate", "In this process and on its GPU, or on a server.")
    vllm_server_base_url: str | None = option(None, "The server's address, in place of its host and port.")
    vllm_server_host: str = option("127.0.0.1", "The server's host.")
    vllm_server_port: int = option(8000, "The server's port.")
    vllm_server_timeout: float = option(240.0, "Seconds to wait for the server to start.")
    vllm_group_port: int = option(51216, "The port over which the server gets the new weights.")
    vllm_gpu_memory_utilization: float = option(0.3, "The share of the GPU's memory that a colocated vLLM takes.")
    vllm_max_model_length: int | None = option(
        None, "Most tokens in a prompt with its response. By default, what the longest prompt needs."
    )
    vllm_tensor_parallel_size: int = option(1, "GPUs that share one colocated engine.")
    vllm_enable_sleep_mode: bool = option(False, "Free a colocated engine's memory during the update.")
    vllm_model_impl: str = option("vllm", "Whose code runs the model: vllm or transformers.")
    vllm_importance_sampling_correction: bool = option(
        True, "Weigh each token by its probability under the policy, over that under vLLM."
    )
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = (
        option("token_truncate", "Take that ratio by token or by response, and clip it or zero it outside its bounds.")
    )
    vllm_importance_sampling_clip_max: float | None = option(2.0, "The ratio's upper bound.")
    vllm_importance_sampling_clip_min: float | None = option(None, "The ratio's lower bound.")

    @property
    def vllm_options(self) -> dict[str, Any]:
        return {name: getattr(self, f"vllm_{name}") for name in ("mode", *BY_MODE[self.vllm_mode])}

    @property
    def importance_bounds(self) -> tuple[float, float]:
        return self.vllm_importance_sampling_clip_min or 0.0, self.vllm_importance_sampling_clip_max or math.inf

    def _check_vllm(self, temperature: float, filters: Filters) -> None:
        own = [spec.name for spec in fields(VLLMConfig) if spec.name.startswith("vllm_")]
        weighing = [name for name in own if name.startswith(WEIGHTS)]
        self.require_needed("use_vllm", *own)
        self.require_needed(weighing[0], *weighing[1:])
        self.require_positive(*weighing[2:])
        if not self.use_vllm:
            return
        others = [f"vllm_{name}" for mode, names in BY_MODE.items() if mode != self.vllm_mode for name in names]
        for name in others:
            if self.is_set(name):
                raise UserError(
                    f"`vllm_mode={self.vllm_mode!r}` does not read `{name}`. Change the mode, or leave it out."
                )
        if self.importance_bounds[0] >= self.importance_bounds[1]:
            raise UserError(f"`{WEIGHTS}clip_min` must be below `{WEIGHTS}clip_max`.")
        if filters.in_use and self.vllm_importance_sampling_correction:
            raise UserError(
                f"With `{filters.in_use[0]}`, vLLM reports other probabilities than the policy's, so the correction "
                f"would be biased. Leave it out, or set `{WEIGHTS}correction` to false."
            )
        if temperature < LEAST_TEMPERATURE:
            raise UserError(f"vLLM cannot sample at a `temperature` below {LEAST_TEMPERATURE}. Raise it.")
        if (engine := engine_of(self)) is not None and engine.shards_weights:
            raise UserError(f"`use_vllm` cannot run under {engine.name}. Use DDP or ZeRO-2.")
