"""Several turns in the slot decoder: a response keeps its slot and its cache while its reply is worked out."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from trl_tldr.models.generation.slots import SlotDecoder
from trl_tldr.models.generation.turns import AWAITED, Replier
from trl_tldr.waiting import waiting_for

LOOKS_PER_READING = 4  # a pass over replies costs as much as a step, so several are gathered for each

# Which responses share a pass changes its rounding. So that a run with quick tools can be repeated exactly, the
# others wait for replies until this many seconds of a rollout have gone on that. After it, they wait for none.
PATIENCE_SECONDS = 0.5


class PausingLoop:
    def __init__(self, decoder: SlotDecoder, replier: Replier) -> None:
        self.decoder, self.replier = decoder, replier
        self.paused: dict[int, Future[Any]] = {}  # by entry
        self.over: set[int] = set()
        self.patience = PATIENCE_SECONDS

    def run(self, progress: Callable[[int], object] | None = None) -> None:
        decoder, looks = self.decoder, 0
        while decoder.waiting or decoder.growing:
            decoder.admit()
            lengths = decoder.growing_lengths()
            for entry, length in zip(decoder.growing, lengths, strict=True):
                if not length and entry not in self.paused and entry not in self.over:
                    self._hand_over(entry)

            if self.over:
                decoder.keep([entry not in self.over for entry in decoder.growing])
                if progress is not None:
                    progress(len(self.over))
                self.over.clear()
            elif self.paused and (looks >= LOOKS_PER_READING or not any(lengths)):
                self._read_replies(has_other_work=any(lengths))
                looks = 0
            else:
                decoder.take_steps([length for length in lengths if length])
                looks += bool(self.paused)

    def _hand_over(self, entry: int) -> None:
        future = self.replier.ask(entry, self.decoder.state.tokens_of(entry))
        if future is None:
            self.over.add(entry)
        else:
            self.paused[entry] = future

    def _read_replies(self, has_other_work: bool) -> None:
        started = time.monotonic()
        done, _ = wait(self.paused.values(), self.patience)
        self.patience = max(self.patience - (time.monotonic() - started), 0.0)
        if not done and not has_other_work:
            with waiting_for(AWAITED):
                done, _ = wait(self.paused.values(), return_when=FIRST_COMPLETED)

        replies = {}
        for entry in [entry for entry, future in self.paused.items() if future in done]:
            del self.paused[entry]
            if reply := self.replier.reply(entry):
                replies[entry] = reply
            else:
                self.over.add(entry)
        self.decoder.read_replies(replies)
