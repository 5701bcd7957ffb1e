"""The sampler that runs the policy itself, by the fastest decoder that passes its check."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trl_tldr.models.compute.attention import without_cudnn
from trl_tldr.models.compute.budget import tokens_that_fit, usable_bytes, within_memory
from trl_tldr.models.compute.checks import is_verified, require_same, shaken_embeddings
from trl_tldr.models.compute.flash import by_flash
from trl_tldr.models.compute.forward import logits_at
from trl_tldr.models.compute.layers import layer_options
from trl_tldr.models.compute.layout import lay_out
from trl_tldr.models.compute.passes import largest_pass
from trl_tldr.models.compute.routes import PROBE, attention_specs, kernel_for, probe_tokens
from trl_tldr.models.generation.cache import cache_dtype, new_cache
from trl_tldr.models.generation.decoder import Decoder, PaddedDecoder, UncachedDecoder
from trl_tldr.models.generation.filters import UNFILTERED, Filters
from trl_tldr.models.generation.graphs import GraphCapture
from trl_tldr.models.generation.pausing import PausingLoop
from trl_tldr.models.generation.sampler import Response, draw_noise
from trl_tldr.models.generation.slots import SlotDecoder, cache_shape_for
from trl_tldr.models.generation.state import GenerationState
from trl_tldr.models.generation.step_weights import ready_for_steps
from trl_tldr.models.generation.turns import Replier, turn_by_turn
from trl_tldr.models.inspection import (
    backbone_of,
    computes_in,
    evaluation_mode,
    overriding,
    positions_of,
    require_positions,
    unwrap_model,
)
from trl_tldr.models.sequences import Sequences, Tokens

logger = logging.getLogger(__name__)

CPU_CACHE_TOKENS = 20_000  # about 35 posts with their responses; a larger cache would set PPO's peak memory
CACHE_SHARE = 0.75  # of the usable memory. The rest is for reading prompts, and for a step's logits

SLOTS, FLASH_SLOTS, GRAPH = "decoding in slots", "decoding by flash attention", "CUDA graph"
OWN_CACHE, REPLIES = "decoding in the model's own cache", "reading replies into the cache"


class DecodeBackend(NamedTuple):
    """Which fast paths a decoder takes. The second and third build on the slots, and the last replaces them."""

    slots: bool = False
    flash: bool = False
    graph: bool = False
    own_cache: bool = True


class NativeSampler:
    """A `Sampler` over a transformers language model.

    Args:
        batch_size: The most responses that grow at once.
        max_tokens: The most prompt tokens that are read in one pass.
        max_cache_tokens: The most tokens in the KV cache, though one response always fits.
        vocabulary_size: The tokenizer's. An embedding table is often padded past it, with ids that are no tokens.

    Within these limits, the free memory decides.
    """

    def __init__(
        self,
        model: nn.Module,
        batch_size: int,
        max_tokens: int | None = None,
        max_cache_tokens: int | None = None,
        vocabulary_size: int | None = None,
        filters: Filters = UNFILTERED,
    ) -> None:
        self.vocabulary_size, self.filters = vocabulary_size, filters
        self.model, self.batch_size = unwrap_model(model), batch_size
        self.max_tokens, self.max_cache_tokens = max_tokens, max_cache_tokens
        self._has_explained = False

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[Tokens],
        noise: Tensor,
        temperature: float,
        stop_tokens: Collection[int],
        progress: Callable[[int], object] | None = None,
        replier: Replier | None = None,
    ) -> list[Response]:
        """With a `replier`, a response goes on after each reply. It holds those too, at a log-probability of 0."""
        if not prompts:
            return []
        one_response = max(map(len, prompts)) + noise.shape[1]
        require_positions(self.model, one_response)

        def sample_within(cache_tokens: int) -> list[Response]:
            device = computes_in(self.model)[0]
            state = GenerationState(
                noise, temperature, stop_tokens, device, self.vocabulary_size, self.filters, prompts
            )
            with self.decoder(backend, prompts, state, cache_tokens) as decoder, ready_for_steps(self.model):
                if replier is None:
                    decoder.run(progress)
                else:
                    assert isinstance(decoder, SlotDecoder)
                    PausingLoop(decoder, replier).run(progress)
            return state.responses()

        def may_retry() -> bool:
            return replier is None or not replier.has_begun  # what a tool has done cannot be taken back

        # In training mode, checkpointing turns a KV cache off. accelerate's `forward` would choose its own precision.
        own_forward = vars(self.model).get("_original_forward", self.model.forward)
        with evaluation_mode(self.model), without_cudnn(), overriding(self.model, forward=own_forward):
            backend, wanted = self.backend(), cache_shape_for(prompts, noise.shape[1], self.batch_size, math.inf)
            if replier is not None and not self._reads_replies(backend):
                return self._turn_by_turn(prompts, noise, temperature, stop_tokens, replier)
            tokens = min(wanted.tokens if backend.slots else wanted.slots * one_response, self._cache_limit(backend))
            return within_memory(self.model, "the KV cache", int(tokens), one_response, sample_within, may_retry)

    def weights_changed(self) -> None:
        torch.clear_autocast_cache()  # its half-precision copies are what every step multiplies by

    def backend(self) -> DecodeBackend:
        """Each fast path that applies here, and has passed its check."""
        backend, kernel, setting = DecodeBackend(), kernel_for(self.model), computes_in(self.model)
        applies = {SLOTS: kernel is not None, FLASH_SLOTS: kernel is by_flash, GRAPH: setting[0].type == "cuda"}
        for field, (path, does) in zip(DecodeBackend._fields, applies.items(), strict=False):
            further = backend._replace(**{field: True})
            if (
                does
                and further.slots
                and is_verified(backbone_of(self.model), path, setting, partial(self._check, further))
            ):
                backend = further
        if backend.slots or is_verified(backbone_of(self.model), OWN_CACHE, setting, partial(self._check, backend)):
            return backend
        return DecodeBackend(own_cache=False)

    @contextmanager
    def decoder(
        self, backend: DecodeBackend, prompts: Sequence[Tokens], state: GenerationState, cache_tokens: float
    ) -> Iterator[Decoder]:
        if not backend.slots:
            rows = min(self.batch_size, len(prompts), cache_tokens // (max(map(len, prompts)) + state.limit))
            yield (PaddedDecoder if backend.own_cache else UncachedDecoder)(
                self.model, prompts, state, max(int(rows), 1)
            )
            return
        device, dtype = computes_in(self.model)
        shape = cache_shape_for(prompts, state.limit, self.batch_size, cache_tokens)
        dtype = dtype if backend.flash else cache_dtype(device, dtype)
        cache = new_cache(attention_specs(backbone_of(self.model)), shape, backend.flash, device, dtype)
        wanted = largest_pass(self.model, Sequences(list(prompts), [()] * len(prompts)), self.max_tokens)
        pass_tokens = min(wanted, tokens_that_fit([self.model]))
        capture = GraphCapture(device) if backend.graph else None
        decoder = SlotDecoder(self.model, prompts, state, shape, cache, pass_tokens, capture)
        try:
            yield decoder
        finally:
            decoder.close()

    def _reads_replies(self, backend: DecodeBackend) -> bool:
        check = partial(self._check_steps, backend, with_replies=True)
        return backend.slots and is_verified(backbone_of(self.model), REPLIES, computes_in(self.model), check)

    def _turn_by_turn(
        self, prompts: Sequence[Tokens], noise: Tensor, temperature: float, stops: Collection[int], replier: Replier
    ) -> list[Response]:
        if not self._has_explained:
            self._has_explained = True
            logger.info("This model cannot keep its cache between turns, so each turn reads the earlier ones again.")
        sample = partial(self.sample, temperature=temperature, stop_tokens=stops)
        return turn_by_turn(sample, prompts, noise, stops, replier, positions_of(self.model))

    def _cache_limit(self, backend: DecodeBackend) -> float:
        (device, dtype), config = computes_in(self.model), self.model.config.get_text_config()
        if backend.slots:
            widths = sum(
                spec.key_heads * (spec.key_width + spec.value_width)
                for spec in attention_specs(backbone_of(self.model))
            )
        else:  # a cache that grows holds a layer twice, and its keys may be fp32
            widths = 4 * getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
        fits = CACHE_SHARE * usable_bytes([self.model]) / (widths * cache_dtype(device, dtype).itemsize)
        return min(fits, self.max_cache_tokens or (CPU_CACHE_TOKENS if device.type == "cpu" else math.inf))

    def _check(self, backend: DecodeBackend) -> None:
        for _ in range(2 if backend.graph else 1):  # every rollout but the first captures after a graph was destroyed
            self._check_steps(backend)

    def _check_steps(self, backend: DecodeBackend, with_replies: bool = False) -> None:
        """The logits of a third step, which may follow replies, against those of a plain pass over the same tokens."""
        model, (device, dtype), words = self.model, computes_in(self.model), probe_tokens(self.model).tolist()
        prompts = [tuple(words[at] for at in prompt) for prompt in PROBE.prompts]
        state = GenerationState(draw_noise(len(prompts), 8 if with_replies else 4, [0]), 1.0, (), device)
        with NativeSampler(model, len(prompts)).decoder(backend, prompts, state, math.inf) as decoder:
            decoder.admit()
            decoder.step(1)
            decoder.step(2)
            if with_replies:
                assert isinstance(decoder, SlotDecoder)
                decoder.read_replies({entry: tuple(words[: 1 + entry % 3]) for entry in decoder.growing})
            decoder.step(state.limit - 1)
            decoded = _centred(decoder.logits)
        responses = [response.tokens[:-1] for response in state.responses()]
        layout = lay_out(Sequences(prompts, responses).select(decoder.growing), None, device)

        def plain(amount: float) -> dict[str, Tensor]:
            with shaken_embeddings(model, amount), layer_options([model], compiler=None):
                return _centred(logits_at(model, layout, layout.token_indices[:, -1]))

        require_same(decoded, plain, device, dtype)


def _centred(logits: Any) -> dict[str, Tensor]:
    """What all of a row's logits have in common changes no probability, and would hide a difference."""
    logits = logits.float().nan_to_num(torch.nan, neginf=0.0)
    return {"logits": logits - logits.mean(1, keepdim=True)}
