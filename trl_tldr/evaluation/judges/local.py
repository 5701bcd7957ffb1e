"""Judges that run in this process: a transformers language model, and a reward model."""

import os
import threading
from functools import cached_property
from typing import Any

import torch
from accelerate import PartialState

from trl_tldr.data.tokens import common_prefix
from trl_tldr.evaluation.judges.base import ComposedJudge, Opinion, by_score
from trl_tldr.evaluation.judges.language_model import Answer, LanguageModel, Request
from trl_tldr.evaluation.judges.ledger import Ledger
from trl_tldr.fingerprints import model_identity
from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.devices import has_native_bf16, placed
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import draw_noise, end_tokens
from trl_tldr.models.inspection import evaluation_mode, positions_of
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.models.weights.loading import load_policy, load_reward_model, load_tokenizer
from trl_tldr.rewards.reading import Reader


class _Loaded:
    """A folder's or Hub id's tokenizer and weights, each loaded when it is first needed."""

    def __init__(self, source: str, quantization: Any = None) -> None:
        self.source, self.quantization, self._lock = os.path.expanduser(source), quantization, threading.Lock()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source)

    @cached_property
    def identity(self) -> Any:
        return [model_identity(self.source), self.quantization]

    def _load(self, loader: Any, half: bool) -> Any:
        model = loader(self.source, quantization=self.quantization, dtype=torch.bfloat16 if half else torch.float32)
        return placed(model, PartialState().device).eval()


class LocalModel(_Loaded, LanguageModel):
    """Without a chat template, the turns are joined by blank lines."""

    decides_by_probabilities = True

    def __init__(self, source: str, quantization: Any = None) -> None:
        super().__init__(source, quantization)
        self.name = f"hf:{source}"

    @cached_property
    def model(self) -> Any:
        return self._load(load_policy, half=has_native_bf16() and self.quantization is not None)

    @cached_property
    def sampler(self) -> NativeSampler:
        return NativeSampler(self.model, batch_size=1)

    def require_ready(self) -> None:
        self.tokenizer  # noqa: B018

    def text_of(self, request: Request) -> str:
        if self.tokenizer.chat_template is None:
            return (self.tokenizer.bos_token or "") + "".join(f"{turn}\n\n" for turn in request.turns)
        return self.tokenizer.apply_chat_template(request.messages(), tokenize=False, add_generation_prompt=True)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def count_tokens(self, request: Request) -> int:
        return len(self.encode(self.text_of(request)))

    def continuations(self, text: str, options: tuple[str, ...]) -> Sequences:
        """Each is tokenised with the text, as the model saw such things in training."""
        rows = [self.encode(text + option) for option in options]
        shared = min(len(common_prefix(rows[0][:-1], row[:-1])) for row in rows)
        return Sequences.cut(rows, [shared] * len(rows))

    @torch.no_grad()
    def respond(self, request: Request) -> Answer:
        with self._lock, evaluation_mode(self.model):
            start, written, has_ended = self.text_of(request), "", True
            room = positions_of(self.model) - len(
                self.encode(start + request.lead + max(request.options, key=len, default=""))
            )
            if room < request.max_tokens:
                return Answer(problem=f"too long for the model's {positions_of(self.model)} positions")
            if request.max_tokens:
                written, has_ended = self._write(start, request)
            if not request.options:
                return Answer(written, problem=None if has_ended else "cut off (length)")
            sequences = self.continuations(start + written + request.lead, request.options)
            logprobs = token_logprobs(self.model, sequences, sequences.mask()).sum(1)
            if logprobs.isnan().any():
                return Answer(written, problem="the model's outputs are not numbers")
            return Answer(written, logprobs.cpu().double().softmax(0).tolist())

    def _write(self, start: str, request: Request) -> tuple[str, bool]:
        stops = end_tokens(self.model.generation_config.eos_token_id, self.tokenizer)
        prompt, temperature = self.encode(start), 1.0 if request.temperature is None else request.temperature
        [(tokens, _)] = self.sampler.sample([prompt], draw_noise(1, request.max_tokens, prompt), temperature, stops)
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True), tokens[-1] in stops


class RewardJudge(_Loaded, ComposedJudge):
    """Scores each answer as the model read its training rows. Equal scores tie."""

    @property
    def name(self) -> str:
        return f"reward:{self.source}"

    @cached_property
    def model(self) -> Any:
        return self._load(load_reward_model, half=False)

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.model, self.tokenizer)

    def opinion(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Opinion:
        rewards = [self._reward(ledger, prompt, answer) for answer in (first, second)]
        if rewards[0] is None or rewards[1] is None:
            return Opinion(None, "too long for the model, or not a number")
        return Opinion(by_score(rewards[0], rewards[1]), f"{rewards[0]:.4f} against {rewards[1]:.4f}")

    def _reward(self, ledger: Ledger, prompt: str, answer: str) -> float | None:
        with self._lock:
            sequences, [is_cut] = self.reader.encode([prompt], [self.reader.spaced(prompt, answer)])
        tokens = sequences.prompts[0] + sequences.completions[0]

        @torch.no_grad()
        def score() -> dict[str, float | None]:
            with self._lock:
                value = None if is_cut else scores(self.model, sequences)
            return {"score": None if value is None or value.isnan() else value.item()}

        return ledger.once(["reward", self.identity, tokens], score, lambda: (len(tokens), 0)).get("score")
