"""Which prompts a rollout gets, in TRL's order, and how they are encoded."""

import logging
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset, Sampler

from trl_tldr.data.chat.conversation import Chat, messages_in
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.errors import UserError
from trl_tldr.rollouts.environment import EMPTY_PROMPT, Environment
from trl_tldr.rollouts.episode import ASKED, COLLATED, Example
from trl_tldr.trainers.front_end.config import FrontEndConfig
from trl_tldr.trainers.ppo.prompts import Rows, is_streamed
from trl_tldr.trainers.samplers import data_seed_of

logger = logging.getLogger(__name__)

Item = TypeVar("Item")


class ExampleMaker:
    """Gives a row its prompt's ids. As in TRL, only the column `prompt` decides them."""

    def __init__(self, tokenizer: Any, template_options: Any, environment: Environment | None) -> None:
        self._environment = environment
        self._encoder, self._options = PromptEncoder(tokenizer, as_trl=True), template_options

    def __call__(self, rows: Iterable[Example]) -> list[Example]:
        return [self._example(row) for row in rows]

    def _example(self, row: Example) -> Example:
        if "prompt" not in row and not (self._environment and self._environment.has_instances):
            raise UserError(f"Prompts are read from a column `prompt`, but the columns are {', '.join(row)}.")
        if any(row.get(name) for name in ("image", "images")):
            raise UserError("The rows have images, but trl_tldr trains on text only. Import this trainer from TRL.")
        given = row.get("prompt", EMPTY_PROMPT)
        if isinstance(given, list) and (messages := messages_in(given)):
            prompt: str = Chat(messages, options=self._options)
        elif not isinstance(given, str) or not given:
            raise UserError(f"A prompt is {given!r:.80}, but must be text or messages. Filter such rows out.")
        elif self._options:
            raise UserError("`chat_template_kwargs` has no effect on prompts that are plain text. Leave it out.")
        else:
            prompt = given
        example = {**row, ASKED: prompt}
        if self._environment is None:
            return example | {COLLATED: tuple(self._encoder.encode(prompt))}
        self._environment.check(example)  # which encodes the prompt itself
        return example


def keep_rows(rows: list[Example]) -> dict[str, Rows]:
    """As a collator. Most batches only repeat a rollout's rows, so nothing is encoded here."""
    return {"rows": Rows(rows)}


def prompts_per_rollout(args: FrontEndConfig) -> int:
    return args.generation_batch_size // args.num_generations


def _repeated(prompts: Iterable[Item], args: FrontEndConfig) -> Iterator[Item]:
    """Each rollout's episodes, once for every micro-batch that trains on it. A last, short rollout is left out."""
    wanted, rest = prompts_per_rollout(args), iter(prompts)
    while len(chosen := list(islice(rest, wanted))) == wanted:
        yield from [row for row in chosen for _ in range(args.num_generations)] * args.micro_batches_per_rollout
    if chosen and args.process_index == 0:
        logger.warning("%d prompts are left out of this epoch, because a rollout takes %d.", len(chosen), wanted)


def _too_few(rows: int, args: FrontEndConfig) -> UserError:
    return UserError(
        f"`train_dataset` has {rows} prompts, but a rollout takes {prompts_per_rollout(args)}. Add prompts, or lower "
        "the batch size."
    )


class RolloutSampler(Sampler[int]):
    """Its order depends on the seed and the epoch alone, so a resumed run sees what an unbroken one would."""

    def __init__(self, rows: int, args: FrontEndConfig) -> None:
        if rows < prompts_per_rollout(args):
            raise _too_few(rows, args)
        self.rows, self.args, self.epoch = rows, args, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        rollouts = self.rows // prompts_per_rollout(self.args)
        return rollouts * self.args.generation_batch_size * self.args.micro_batches_per_rollout

    def __iter__(self) -> Iterator[int]:
        order, generator = torch.arange(self.rows), torch.Generator().manual_seed(data_seed_of(self.args))
        for _ in range(self.epoch + 1 if self.args.shuffle_dataset else 0):
            order = torch.randperm(self.rows, generator=generator)
        return _repeated(order.tolist(), self.args)


class RolloutStream(IterableDataset[Example]):
    """The same for a stream, which starts over when it ends."""

    def __init__(self, stream: Any, args: FrontEndConfig) -> None:
        if args.dataloader_num_workers:
            raise UserError("A streamed `train_dataset` is read in order. Set `dataloader_num_workers` to 0.")
        if args.shuffle_dataset and not hasattr(stream, "shuffle"):
            raise UserError("This streamed `train_dataset` cannot be shuffled. Set `shuffle_dataset` to False.")
        if (rows := len(list(islice(stream, prompts_per_rollout(args))))) < prompts_per_rollout(args):
            raise _too_few(rows, args)
        self.stream = stream.shuffle(seed=data_seed_of(args)) if args.shuffle_dataset else stream
        self.args = args

    def __iter__(self) -> Iterator[Example]:
        for epoch in count():
            if hasattr(self.stream, "set_epoch"):
                self.stream.set_epoch(epoch)
            episodes = _repeated(self.stream, self.args)
            if not (first := list(islice(episodes, 1))):
                raise UserError(f"`train_dataset` ran dry on pass {epoch + 1}. A stream must be able to start over.")
            yield from first
            yield from episodes


def in_rollouts(dataset: Any, args: FrontEndConfig) -> RolloutSampler | RolloutStream:
    return RolloutStream(dataset, args) if is_streamed(dataset) else RolloutSampler(len(dataset), args)
