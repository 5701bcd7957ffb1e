"""The sampler that hands its prompts to vLLM, through TRL."""

import math
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
import trl
from accelerate.utils import gather_object
from packaging.version import Version
from torch import Tensor, nn
from trl.import_utils import is_vllm_available

from trl_tldr.errors import RunStopped, UserError
from trl_tldr.models.generation.colocated import start_colocated, stop_colocated
from trl_tldr.models.generation.filters import FILTER_FIELDS, Filters
from trl_tldr.models.generation.sampler import Response
from trl_tldr.models.generation.vllm_seeds import RequestSeeds, seed_client, seed_engine
from trl_tldr.models.sequences import Tokens
from trl_tldr.models.weights.quantization import Quantization

UNPACKS_4BIT = "1.20"  # TRL does, before it sends such weights. TRL 1.12 sends their bytes


def require_vllm(quantization: Quantization | None) -> None:
    """
    Args:
        quantization: Of the policy.
    """
    if quantization == "8bit":
        raise UserError("vLLM cannot take a policy's 8-bit weights. Quantise it to 4 bits, or turn `use_vllm` off.")
    if quantization == "4bit" and Version(trl.__version__) < Version(UNPACKS_4BIT):
        raise UserError(f"Sending 4-bit weights to vLLM needs TRL {UNPACKS_4BIT}. Upgrade it, or turn `use_vllm` off.")
    if not is_vllm_available():
        raise UserError("`use_vllm` needs vLLM. Install it with `pip install 'trl_tldr[vllm]'`.")


class VLLMSampler:
    """A `Sampler` in vLLM's own precision. A prompt's noise gives only the seed of vLLM's own random numbers.

    vLLM starts when it is first needed, and again after `close`. All processes must call each method together.

    Args:
        seed: Of the requests that come before any `sample` or `seed_requests`.
        options: Of TRL's `VLLMGeneration`.
    """

    # Colocated engines would share vLLM's process groups, so only one runs at a time. Holding it here also keeps
    # the garbage collector from running its finalizer, which destroys the default group.
    _colocated: ClassVar["VLLMSampler | None"] = None

    def __init__(
        self, policy: nn.Module, accelerator: Any, tokenizer: Any, filters: Filters, seed: int, **options: Any
    ) -> None:
        # With these, the checkpoint's generation config has no say in the distribution.
        self._options = options | {name: getattr(filters, name) for name in FILTER_FIELDS} | {"logprobs": 0}
        self._policy, self._accelerator, self._tokenizer = policy, accelerator, tokenizer
        self._is_served = options["mode"] == "server"
        self._sharers = accelerator.num_processes if self._is_served else options["tensor_parallel_size"]
        self._seeds = RequestSeeds([_seed_from((seed, accelerator.process_index // self._sharers))])
        self._engine: Any = None
        self._is_stale = True

    @property
    def engine(self) -> Any:
        """TRL's `VLLMGeneration`."""
        if self._engine is None:
            self._start()
        return self._engine

    def send_weights(self) -> None:
        """If they have changed since the engine last got them."""
        if self._engine is None:
            self._start()
        elif self._is_stale:
            self._engine.sync_weights()
        self._is_stale = False

    def seed_requests(self, seed: Sequence[int]) -> None:
        """For a caller that asks the `engine` itself."""
        self._seeds.begin_with(self._of_all_sharers([_seed_from((*seed, self._accelerator.process_index))]))

    def sample(
        self,
        prompts: Sequence[Tokens],
        noise: Tensor,
        temperature: float,
        stop_tokens: Collection[int],
        progress: Callable[[int], object] | None = None,
    ) -> list[Response]:
        self._seeds.begin_with(self._of_all_sharers([_seed_from(row) for row in noise.numpy()]))
        with torch.autocast(self._accelerator.device.type, enabled=False):  # vLLM's kernels expect its own types
            self.send_weights()
            engine = self._engine
            engine.temperature, engine.max_completion_length = temperature, noise.shape[1]
            engine.generation_kwargs = {"stop_token_ids": sorted(stop_tokens), "ignore_eos": True}
            _, completions, logprobs, *_ = engine.generate([list(prompt) for prompt in prompts], None, 1)
        if not all(completions):
            raise RunStopped("vLLM gave an empty response, so a prompt fills its context. Raise its model length.")
        if progress is not None:
            progress(len(prompts))
        return [
            Response(tuple(tokens), tuple(math.nan if own is None else own for own, *_ in steps))
            for tokens, steps in zip(completions, logprobs, strict=True)
        ]

    def weights_changed(self) -> None:
        self._is_stale = True

    def close(self) -> None:
        """Give back a colocated engine's memory, or the port over which a server gets its weights."""
        engine, self._engine = self._engine, None
        if engine is None:
            return
        if not self._is_served:
            VLLMSampler._colocated = None
            stop_colocated(engine, self._had_default_group)
        elif self._accelerator.is_main_process:
            engine.vllm_client.close_communicator()

    def _start(self) -> None:
        from trl.generation.vllm_generation import VLLMGeneration

        start = partial(VLLMGeneration, self._policy, self._accelerator, self._tokenizer, **self._options)
        if self._is_served:
            self._engine = start()
            if self._accelerator.is_main_process:
                seed_client(self._engine.vllm_client, self._seeds)
        else:
            if VLLMSampler._colocated is not None:
                VLLMSampler._colocated.close()
            self._had_default_group = torch.distributed.is_initialized()
            self._engine = start_colocated(start, self._policy, self._accelerator.device)
            VLLMSampler._colocated = self
            seed_engine(self._engine.llm.llm_engine, self._seeds)
        self._engine.sync_weights()  # it has read those of the policy's folder

    def _of_all_sharers(self, own: list[int]) -> list[int]:
        """Those of the processes that share this one's engine, in the order in which TRL joins their prompts."""
        first = self._accelerator.process_index // self._sharers * self._sharers
        return list(chain.from_iterable(gather_object([own])[first : first + self._sharers]))


def _seed_from(numbers: Any) -> int:
    return zlib.crc32(np.asarray(numbers).tobytes())
