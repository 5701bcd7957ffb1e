"""A file of every answered call, so that an interrupted job never pays twice."""

import glob
import hashlib
import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trl_tldr.errors import UserError

logger = logging.getLogger(__name__)

FORMAT = 2  # of a line. In lines without one, a question to a server lacks the address
BATCH = 32  # calls that a local model answers together

AnswerAll = Callable[[list[Any]], list[Any]]
Waiting = dict[AnswerAll, dict[str, tuple[Any, Any]]]  # by key, an item and what it asks
Size = Callable[[], tuple[int, int]]  # a call's tokens, in and out


class CallFailedError(Exception):
    """No answer came. Nothing is saved, so the next job asks again."""


class RefusedError(Exception):
    """This one question cannot be answered, as when it is too long. It cost nothing, so it is not saved either."""


class Deferred(Exception):
    """The call waits in the ledger for others to join it. Whoever made it makes it again afterwards."""


class Ledger:
    """A line of JSON for each call: a hash of the question, what was `asked` in words, and the answer.

    Without a path, the answers are kept in memory. Appends from two machines can overwrite each other, so each further
    process writes a file of its own beside it, as `calls.rank-1.jsonl`. All of them are read.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        files = [] if path is None else _files_of(Path(path))
        self.path, self.asked = files[-1] if files else None, 0
        self._answers: dict[str, Any] = {}
        self._earlier: set[str] = set()  # the keys of lines without a `FORMAT`
        self._lock, self._locks = threading.Lock(), defaultdict[str, threading.Lock](threading.Lock)
        self._is_mid_line = False
        self._waiting: Waiting | None = None
        for file in filter(Path.is_file, files):
            self._read(file)

    def _read(self, path: Path) -> None:
        torn = 0
        with path.open("rb") as file:
            for line in filter(bytes.strip, file):
                self._is_mid_line = path == self.path and not line.endswith(b"\n")
                try:
                    entry = json.loads(line)
                    self._answers[entry["key"]] = entry["answer"]
                    if "format" not in entry:
                        self._earlier.add(entry["key"])
                except (ValueError, KeyError, TypeError):
                    torn += 1
        if torn:
            logger.warning("%d lines of %s were cut short. Those calls are made again if they are needed.", torn, path)

    def once(self, question: Any, ask: Callable[[], Any], size: Size = lambda: (0, 0), asked: Any = None) -> Any:
        """The saved answer to this question, or else that of `ask`."""
        key = _key(question)
        with self._lock:
            own = self._locks[key]
        with own:  # two threads with one question make one call
            if key not in self._answers:
                self._save(key, self._answer(ask, size), asked)
        return self._answers[key]

    def from_earlier_release(self, question: Any) -> Any:
        """The answer that was saved without a server's address, or None."""
        return self._answers[key] if self._earlier and (key := _key(question)) in self._earlier else None

    def attribute_earlier_calls(self, model: str, address: str) -> None:
        """Take that model's calls without an address for this server's, unless they are another's already."""
        with self._lock:
            if self._earlier and (key := _key(["server of", model])) not in self._answers:
                self._append(key, _key(address))

    def are_earlier_calls_of(self, model: str, address: str) -> bool:
        return self._answers.get(_key(["server of", model])) == _key(address)

    def together(self, question: Any, answer_all: AnswerAll, item: Any, size: Size, asked: Any = None) -> Any:
        """`once`, for a model that is faster on many items than on one. While `gathering`, it raises `Deferred`."""
        if self._waiting is not None and (key := _key(question)) not in self._answers:
            self._waiting.setdefault(answer_all, {})[key] = item, asked
            raise Deferred
        return self.once(question, lambda: answer_all([item])[0], size, asked)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """At its end, each model answers the calls that were deferred."""
        waiting: Waiting = {}
        self._waiting = waiting
        try:
            yield
        finally:
            self._waiting = None
        for answer_all, items in waiting.items():
            answers = answer_all([item for item, _ in items.values()])
            for (key, (_, asked)), answer in zip(items.items(), answers, strict=True):
                self._save(key, answer, asked)

    def _answer(self, ask: Callable[[], Any], size: Size) -> Any:
        return ask()

    def _save(self, key: str, answer: Any, asked: Any) -> None:
        with self._lock:
            self._append(key, answer, asked)
            self.asked += 1

    def _append(self, key: str, answer: Any, asked: Any = None) -> None:
        if self.path is not None:
            words = {} if asked is None else {"asked": asked}
            line = json.dumps({"key": key, **words, "answer": answer, "format": FORMAT}) + "\n"
            if self._is_mid_line:  # an interrupted job left half a line
                line = "\n" + line
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("ab", buffering=0) as file:
                    file.write(line.encode())
            except OSError as error:
                raise UserError(f"Cannot write {self.path}: {error.strerror}.") from error
        self._answers[key], self._is_mid_line = answer, False


class DryLedger(Ledger):
    """Counts the calls that a job would make beyond those saved, and makes none."""

    def __init__(self, path: str | Path | None = None) -> None:
        super().__init__(path)
        self.path, self.input_tokens, self.output_tokens = None, 0, 0

    def _answer(self, ask: Callable[[], Any], size: Size) -> Any:
        inputs, outputs = size()
        with self._lock:
            self.input_tokens, self.output_tokens = self.input_tokens + inputs, self.output_tokens + outputs
            return {"text": f"{self.input_tokens} {'word ' * 40}"}  # an answer may be part of the next question

    @contextmanager
    def gathering(self) -> Iterator[None]:
        yield

    def counts(self) -> dict[str, int]:
        return {"calls": self.asked, "input_tokens": self.input_tokens, "max_output_tokens": self.output_tokens}


def _files_of(path: Path) -> list[Path]:
    """This process's own comes last. Where two have asked the same, each then resumes with the answer that it got."""
    rank = os.environ.get("RANK", "0")  # accelerate's state may not be made before a trainer's config
    own = path if rank == "0" else path.with_stem(f"{path.stem}.rank-{rank}")
    further = sorted(path.parent.glob(f"{glob.escape(path.stem)}.rank-*{glob.escape(path.suffix)}"))
    return [*(file for file in (path, *further) if file != own), own]


def _key(question: Any) -> str:
    return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:32]
