"""A transformers language model that runs in this process."""

import os
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from accelerate import PartialState
from torch import Tensor

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.tokens import TextEncoder, common_prefix
from trl_tldr.errors import UserError
from trl_tldr.fingerprints import model_identity
from trl_tldr.llm.language_model import Answer, LanguageModel, Request
from trl_tldr.llm.ledger import BATCH
from trl_tldr.llm.settings import ModelSettings
from trl_tldr.models.compute.forward import in_passes, token_stats
from trl_tldr.models.devices import has_native_bf16, to_device
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import draw_noise, vocabulary_size_of
from trl_tldr.models.inspection import evaluation_mode, positions_of
from trl_tldr.models.sequences import Sequences, Tokens, pad_right
from trl_tldr.models.weights.loading import load_policy, load_tokenizer
from trl_tldr.rollouts.task import stop_tokens

THINK = "<think>"
REASONING_MARKS = (THINK, "</think>", "<|channel|>", "<|message|>")


class Loaded:
    """A folder's or Hub id's tokenizer and weights, each loaded when it is first needed."""

    def __init__(self, source: str, quantization: Any = None, revision: str | None = None) -> None:
        self.source, self.revision, self.in_bf16 = os.path.expanduser(source), revision, quantization == "bf16"
        self.quantization = None if self.in_bf16 else quantization
        self._lock = threading.RLock()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source, self.revision)

    @cached_property
    def identity(self) -> Any:
        return [model_identity(self.source), self.quantization, *filter(None, [self.revision, self.in_bf16])]

    def require_ready(self) -> None:
        self.tokenizer  # noqa: B018

    def _load(self, loader: Any, half: bool = False) -> Any:
        dtype = torch.bfloat16 if half or self.in_bf16 else torch.float32
        model = loader(self.source, self.revision, quantization=self.quantization, dtype=dtype)
        return to_device(model, PartialState().device).eval()


class LocalModel(Loaded, LanguageModel):
    """Control tokens come from the chat template only. Without one, the turns are joined by blank lines."""

    decides_by_probabilities = answers_in_batches = True

    def __init__(self, source: str, settings: ModelSettings | None = None, revision: str | None = None) -> None:
        self.settings, self.name = settings or ModelSettings(), f"hf:{source}"
        super().__init__(source, self.settings.quantization, revision)

    @cached_property
    def model(self) -> Any:
        return self._load(load_policy, half=has_native_bf16() and self.quantization is not None)

    @cached_property
    def _encoder(self) -> ChatEncoder | TextEncoder:
        template = str(self.tokenizer.chat_template or "")
        self.reasons = any(mark in template for mark in REASONING_MARKS)
        if self.settings.reasoning_effort and "reasoning_effort" not in template:
            raise UserError(f"The chat template of {self.name} has no `reasoning_effort`. Leave it out.")
        return (ChatEncoder if template else TextEncoder)(self.tokenizer)

    def require_ready(self) -> None:
        self._encoder  # noqa: B018

    def encode(self, request: Request, begun: str = "") -> Tokens:
        """With the start of a reply, which a template sets where an answer goes, and so after any reasoning."""
        if isinstance(self._encoder, TextEncoder):
            return tuple(self._encoder.prompts(["".join(f"{turn}\n\n" for turn in request.turns) + begun])[0])
        options = {"reasoning_effort": effort} if (effort := self.settings.reasoning_effort) else {}
        chat = Chat(request.messages(), options=options)
        return tuple(self._encoder.prompt(chat.answered(begun) if begun else chat))

    def count_tokens(self, request: Request) -> int:
        return len(self.encode(request))

    def continuations(self, request: Request, written: str = "") -> Sequences:
        """Each option is tokenised with the text, as the model saw such things in training."""
        rows = [self.encode(request, written + request.lead + option) for option in request.options]
        return Sequences.cut(rows, [len(common_prefix(rows[0], *(row[:-1] for row in rows)))] * len(rows))

    @torch.no_grad()
    def respond_all(self, requests: Sequence[Request]) -> list[Answer]:
        with self._lock, evaluation_mode(self.model):
            answers = self._write(requests)
            choices = {
                at: self.continuations(request, answer.final)
                for at, (request, answer) in enumerate(zip(requests, answers, strict=True))
                if request.options and (answer.is_cut_off or not answer.problem)
            }
            for at in [at for at, own in choices.items() if own.longest() > positions_of(self.model)]:
                answers[at] = self._too_long
                del choices[at]
            for at, logprobs in zip(choices, self._logprobs(list(choices.values())), strict=True):
                answers[at] = Answer(answers[at].text, logprobs.double().softmax(0).tolist())
                if logprobs.isnan().any():
                    answers[at] = Answer(answers[at].text, problem="the model's outputs are not numbers")
        return answers

    @property
    def _too_long(self) -> Answer:
        return Answer(problem=f"too long for the model's {positions_of(self.model)} positions")

    def _write(self, requests: Sequence[Request]) -> list[Answer]:
        answers = [Answer()] * len(requests)
        prompts = {at: self.encode(request) for at, request in enumerate(requests) if request.max_tokens}
        stops = stop_tokens(self.tokenizer, self.model.generation_config.eos_token_id)

        def drawn_alike(at: int) -> tuple[int, float]:
            request = requests[at]
            start = self.continuations(request).longest() if request.options else len(prompts[at])
            limit = int(min(self.limit_for(request), positions_of(self.model) - start))
            return limit, 1.0 if request.temperature is None else request.temperature

        for (limit, temperature), group in groupby(sorted(prompts, key=drawn_alike), drawn_alike):
            members = {at: prompts[at] for at in group}
            if limit < 1:
                answers = [self._too_long if at in members else answer for at, answer in enumerate(answers)]
                continue
            noise = torch.cat([draw_noise(1, limit, prompt) for prompt in members.values()])
            sampler = NativeSampler(self.model, BATCH, vocabulary_size=vocabulary_size_of(self.tokenizer))
            responses = sampler.sample([*members.values()], noise, temperature, stops)
            for at, (tokens, _) in zip(members, responses, strict=True):
                has_ended = tokens[-1] in stops
                text = self._decode(prompts[at], tokens[:-1] if has_ended else tokens)
                answers[at] = Answer(text, problem=None if has_ended else "cut off (length)")
        return answers

    def _decode(self, prompt: Tokens, tokens: Tokens) -> str:
        """With the marks that set reasoning apart, also the one with which a template has opened it."""
        text = self.tokenizer.decode(list(tokens))
        for special in {*self.tokenizer.all_special_tokens} - {*REASONING_MARKS}:
            text = text.replace(special, "")
        is_opened = self.tokenizer.decode(list(prompt[-8:])).rstrip().endswith(THINK)
        return THINK + text if is_opened else text

    def _logprobs(self, choices: list[Sequences]) -> Sequence[Tensor]:
        """For each question, (options,) log-probabilities."""
        if not choices:
            return []
        starts = dict(_shared_starts([own.prompts[0] for own in choices if own.lengths().max() == 1]))
        rows = [prompt + option for own in choices for prompt, option in zip(own.prompts, own.completions, strict=True)]
        asked = [prompt for own in choices for prompt in own.prompts]
        sequences = Sequences.cut(rows, [starts.get(prompt, len(prompt)) for prompt in asked])
        score = partial(self._of_options, dict(zip(rows, map(len, asked), strict=True)))
        return in_passes(score, self.model, sequences).cpu().split(list(map(len, choices)))

    def _of_options(self, option_starts: dict[Tokens, int], part: Sequences) -> Tensor:
        """Nothing reads a row's last token, so without it the options of one token share their whole row."""
        pairs = list(zip(part.prompts, part.completions, strict=True))
        first = torch.tensor([option_starts[prompt + rest] - len(prompt) for prompt, rest in pairs])
        mask = part.mask() & (torch.arange(part.mask().shape[1]) >= first[:, None])
        blanked = Sequences(part.prompts, [(*rest[:-1], 0) for rest in part.completions])
        return token_stats(self.model, blanked, mask, labels=pad_right(part.completions)).logprobs.sum(1)


def _shared_starts(rows: list[Tokens]) -> Iterator[tuple[Tokens, int]]:
    """Each row, with the length of a start that is computed once: a pair's two orders differ only after the prompt."""
    groups: list[list[Tokens]] = []
    for row in sorted(set(rows)):
        if groups and 2 * len(common_prefix(groups[-1][0], row)) > len(row):
            groups[-1].append(row)
        else:
            groups.append([row])
    for group in groups:
        yield from ((row, len(common_prefix(group[0], group[-1]))) for row in group)
