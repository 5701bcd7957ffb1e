"""The loop that grows responses, and its plain forms."""

import inspect
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from trl_tldr.models.compute.costs import DONE, operations_per_token
from trl_tldr.models.compute.forward import logits_at
from trl_tldr.models.compute.layers import routing
from trl_tldr.models.compute.layout import lay_out
from trl_tldr.models.compute.routes import unfit_architecture
from trl_tldr.models.devices import send
from trl_tldr.models.generation.state import GenerationState
from trl_tldr.models.inspection import backbone_of, first_position
from trl_tldr.models.sequences import Sequences, Tokens, pad_right

# Finding out which responses have ended makes the host wait for a GPU. In between, those that have stand still.
CPU_STEPS_PER_LOOK = 1
GPU_STEPS_PER_LOOK = 4


class Decoder:
    """Entries number the prompts. They wait, then grow in one of `size` slots until they have ended."""

    logits: Tensor  # (slots, vocabulary) of the latest step

    def __init__(self, model: Any, prompts: Sequence[Tokens], state: GenerationState, size: int) -> None:
        self.model, self.prompts, self.state, self.size = model, prompts, state, size
        self.device = state.tokens.device
        self.waiting = deque(sorted(range(len(prompts)), key=lambda entry: (len(prompts[entry]), prompts[entry])))
        self.growing: list[int] = []
        self.entries = torch.full((size,), state.idle, device=self.device)  # `growing`, and then idle slots

    def run(self, progress: Callable[[int], object] | None = None) -> None:
        while self.waiting or self.growing:
            self.admit()
            lengths = self.growing_lengths()
            if all(lengths):
                self.take_steps(lengths)
                continue
            self.keep([length > 0 for length in lengths])
            if progress is not None:
                progress(lengths.count(0))

    def growing_lengths(self) -> list[int]:
        """For each slot in use, and 0 where the response has ended. This waits for the device."""
        return self.state.growing_lengths(self.entries[: len(self.growing)])

    def take_steps(self, lengths: list[int]) -> None:
        """Those until the next look, given the lengths of the responses that have not ended."""
        steps = CPU_STEPS_PER_LOOK if self.device.type == "cpu" else GPU_STEPS_PER_LOOK
        for taken in range(min(steps, self.state.limit - min(lengths))):
            self.step(min(max(lengths) + taken, self.state.limit))

    def admit(self) -> None:
        """Give free slots to waiting entries, each with its first token drawn."""
        raise NotImplementedError

    def step(self, longest: int) -> None:
        """Draw a token for every slot. No response has more than `longest` yet."""
        raise NotImplementedError

    def keep(self, kept: list[bool]) -> None:
        """Free the other slots."""
        raise NotImplementedError

    def _seat(self, growing: list[int]) -> None:
        self.growing = growing
        self.entries.copy_(send(pad_right([growing], self.size, self.state.idle)[0], self.device))


class UncachedDecoder(Decoder):
    """Reads each text whole again for every token. That is slow, but right for any causal model."""

    def admit(self) -> None:
        if not self.growing:
            self._seat([self.waiting.popleft() for _ in range(min(self.size, len(self.waiting)))])
            self.step(0)

    def step(self, longest: int) -> None:
        responses = self.state.responses()
        texts = Sequences(list(self.prompts), [response.tokens for response in responses]).select(self.growing)
        layout = lay_out(texts, None, self.device)
        self.logits = logits_at(self.model, layout, layout.token_indices[:, -1])
        self.state.draw(self.entries[: len(self.growing)], self.logits)

    def keep(self, kept: list[bool]) -> None:
        self._seat([entry for entry, is_kept in zip(self.growing, kept, strict=True) if is_kept])


class PaddedDecoder(Decoder):
    """A left-padded row for each response, in whatever cache the model makes. A batch ends before the next begins."""

    def admit(self) -> None:
        if self.growing:
            return
        self._seat([self.waiting.popleft() for _ in range(min(self.size, len(self.waiting)))])
        prompts = [self.prompts[entry] for entry in self.growing]
        # A model's own cache drops what lies outside its config's window, even if its attention has none.
        is_windowed = getattr(self.model.config, "sliding_window", None) and not unfit_architecture(
            backbone_of(self.model)
        )
        self.cache: Any = DynamicCache() if is_windowed else None
        self.mask = send(pad_right([[1] * len(prompt) for prompt in prompts]).flip(1), self.device)
        self._extend(send(pad_right([prompt[::-1] for prompt in prompts]).flip(1), self.device), self.mask)

    def step(self, longest: int) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        # With no attention layer, a model reads the mask as covering its new tokens alone.
        is_recurrent = set(getattr(self.model.config, "layer_types", None) or ()) == {"linear_attention"}
        self._extend(self.state.latest(self.entries[: len(self.growing)])[:, None], None if is_recurrent else self.mask)

    def keep(self, kept: list[bool]) -> None:
        rows = [row for row, is_kept in enumerate(kept) if is_kept]
        if rows:
            on_device = send(torch.tensor(rows), self.device)
            self.cache.reorder_cache(on_device)
            self.mask = self.mask[on_device]
        self._seat([self.growing[row] for row in rows])

    def _extend(self, tokens: Tensor, mask: Tensor | None) -> None:
        accepted = inspect.signature(type(self.model).forward).parameters
        cache_name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :] + first_position(self.model)
        optional = {"position_ids": positions, "logits_to_keep": 1, cache_name: self.cache}
        inputs = {name: value for name, value in optional.items() if name in accepted}
        with routing(self.model):
            output = self.model(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        self.cache, self.logits = output[cache_name], output.logits[:, -1]
        self.state.draw(self.entries[: len(self.growing)], self.logits)
        DONE.tokens += tokens.numel()
        DONE.operations += tokens.numel() * operations_per_token(backbone_of(self.model))
