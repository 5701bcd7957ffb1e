"""New comparisons: pairs of a policy's responses, decided by a judge, by rewards or by people."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.audits.ballots import key_path, read_ballot, write_ballot
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.pairs import CUT_OFF, read_verdicts
from trl_tldr.data.prompts import PromptEncoder
from trl_tldr.data.winners import winner_of
from trl_tldr.errors import UserError, Waiting, require_above_zero
from trl_tldr.evaluation.config import JudgingConfig
from trl_tldr.fingerprints import Fingerprint
from trl_tldr.models.processes import across_processes, on_main_process
from trl_tldr.models.sequences import Tokens
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.rewarding import build_reward, fingerprints_of, identity_of
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.recipe.rewards import ENTRIES, RewardEntry
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.base import Need, Stage
from trl_tldr.pipeline.stages.judging import ask_judge, check_judge, unanswered_text
from trl_tldr.pipeline.stages.scored import JudgeUse, ScoredStage, judge_identities
from trl_tldr.records import Metrics, Row
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rewards.scorers import FunctionReward
from trl_tldr.rollouts.episode import Episode, columns_of
from trl_tldr.runs.folder import BALLOT_FILE, VERDICTS, RunFolder

logger = logging.getLogger(__name__)


@dataclass
class LabelConfig(JudgingConfig):
    """
    Args:
        pairs: One for each of this many rows of the training prompts, or for all if there are fewer.
        ballot: Write the pairs into a table for people, and go on once they have voted.
        min_votes: On the ballot. Null is a vote on every pair.
        sample_from: A column whose text the policy answers in place of the prompt, or of the user's last message. Rows
            with the same text share their samples.
        samples: Responses to each prompt, of which the best and the worst by `rewards` make its pair. Null is 2, or 1
            with `revise`.
    """

    temperature: float = 0.7
    pairs: int = 1000
    ballot: bool = False
    min_votes: int | None = None
    sample_from: str | None = None
    samples: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("temperature", "pairs", "min_votes", "samples"):
            require_above_zero(name, getattr(self, name))
        if self.min_votes and not self.ballot:
            raise UserError("`min_votes` has no effect without `ballot`. Set both, or neither.")


class LabelStage(ScoredStage):
    CONFIG = LabelConfig
    KEYS: ClassVar = {"start": str | None, "rewards": ENTRIES, "reward_weights": list[float] | None}
    KEYS |= {"revise": str | dict[str, Any] | None}

    @classmethod
    def build(cls, name: str, recipe: Recipe) -> Stage:
        stage = super().build(name, recipe)
        if len(deciders := [key for key in ("judge", "rewards", "ballot") if stage.values.get(key)]) != 1:
            found = " and ".join(deciders) or "none"
            raise UserError(f"Set one of `{name}.judge`, `{name}.rewards` and `{name}.ballot`. It has {found}.")
        if stage.values.get("reward_weights") and deciders != ["rewards"]:
            raise UserError(f"`{name}.reward_weights` has no effect without `{name}.rewards`.")
        assert isinstance(stage, LabelStage)
        if stage.reviser and (stage.reviser.is_model or stage.reviser.is_judge):
            raise UserError(f"`{name}.revise` must name a function, as in 'edits.py:shorten'.")
        if stage.samples < stage.least_samples:
            raise UserError(f"`{name}.samples` is 1, but a pair needs two responses. Raise it, or set `{name}.revise`.")
        if stage.samples > stage.least_samples and deciders != ["rewards"]:
            raise UserError(f"`{name}.samples` needs `{name}.rewards`, which choose a pair among the responses.")
        return stage

    @property
    def reviser(self) -> RewardEntry | None:
        """It is named and called as a reward function is, and returns texts."""
        return RewardEntry.read(self.values["revise"], "revise") if self.values.get("revise") else None

    @property
    def least_samples(self) -> int:
        return 1 if self.reviser else 2

    @property
    def samples(self) -> int:
        return self.config.samples or self.least_samples

    @property
    def listed_rewards(self) -> list[Any]:
        return self.values.get("rewards") or []

    @property
    def needs(self) -> list[Need]:
        return [Need("start", self.start), *self.reward_needs()]

    @property
    def datasets(self) -> tuple[str, ...]:
        return (self.recipe.data.prompt_source,)

    def identities(self) -> dict[str, Any]:
        own = {f"{self.name}.revise": identity_of(self.reviser, self.recipe)} if self.reviser else {}
        return super().identities() | judge_identities(self) | own

    def inputs(self) -> dict[str, Fingerprint]:
        prints = fingerprints_of(self.reviser, self.recipe) if self.reviser else {}
        return super().inputs() | {f"{self.name}.revise.{key}": own for key, own in prints.items()}

    @property
    def _stream(self) -> int:
        """So that two label stages draw other prompts and other responses."""
        return zlib.crc32(self.name.encode())

    def has_new_input(self, folder: RunFolder) -> bool:
        if not (ballot := folder.path / self.name / BALLOT_FILE).is_file():
            return False
        saved = read_verdicts(ballot.with_name(f"{VERDICTS}.jsonl"))
        return [row["winner"] for row in read_ballot(ballot, key_path(ballot))] != [row["winner"] for row in saved]

    def check(self, context: Context) -> None:
        super().check(context)
        if context.environment(self.name) is not None:
            raise UserError(
                f"`{self.name}` saves each response as one text, so it cannot label episodes with `tools` or an "
                "`environment`. Train on those with an online stage, such as online DPO."
            )
        examples = context.data.prompts(self, "train", self.config.pairs, self._stream)[0]
        if self.config.sample_from:
            self._asked(context, examples)
        self.check_rewards(context, examples, [self.reviser] if self.reviser else [])
        check_judge(self.config.judges, self.config, context.folder.path)

    def run(self, context: Context) -> Metrics:
        examples, data = context.data.prompts(self, "train", self.config.pairs, self._stream)
        if self.config.ballot:
            verdicts = self._by_people(context, examples)
        elif self.config.judges:
            verdicts = ask_judge(context, self, self.config.judges, self._pairs(context, examples), VERDICTS)
        else:
            verdicts = self._by_rewards(context, examples)
        context.save_rows(self, VERDICTS, verdicts)
        if context.unanswered:
            raise UserError(unanswered_text(context.unanswered))
        counts = Counter(row["winner"] for row in verdicts)
        metrics = {"decided": counts["a"] + counts["b"], "ties": counts["tie"], "undecided": counts[None]}
        logger.info("Of %d pairs, %d are decided, %d tie and %d have no verdict.", len(verdicts), *metrics.values())
        if not metrics["decided"]:
            raise UserError(
                f"`{self.name}` decided none of its pairs, so they would teach nothing. Decide another way."
            )
        return metrics | {
            "pairs": len(verdicts),
            CUT_OFF: sum(CUT_OFF in row for row in verdicts),
            "data": {"train": data},
        }

    def _pairs(self, context: Context, examples: Any) -> list[Row]:
        episodes = self._candidates(context, examples)
        return list(map(_pair, episodes[::2], episodes[1::2]))

    def _candidates(self, context: Context, examples: Any) -> list[Episode]:
        """Each example's responses in turn. A revision stands before its draft."""
        episodes = self._samples(context, list(examples), self.samples)
        context.release_models()
        if not self.reviser:
            return episodes
        revised = self._revised(context, self.reviser, episodes)
        return [one for pair in zip(revised, episodes, strict=True) for one in pair]

    def _samples(self, context: Context, examples: list[Row], each: int) -> list[Episode]:
        """So many for each example in turn."""

        def sample(rows: Iterable[Row]) -> list[Episode]:
            asked = [row for row in rows for _ in range(each)]
            policy = context.policy(self.start)
            return context.answers(policy, asked, self.config, None, self.name, self._stream).episodes

        if self.config.sample_from is None:
            return sample(examples)
        task, prompts = context.task(self.config), self._asked(context, examples)
        distinct = {ids: example | {"prompt_ids": ids} for ids, example in zip(prompts, examples, strict=True)}
        episodes = iter(sample(distinct.values()))
        responses = {ids: [next(episodes).completion_ids for _ in range(each)] for ids in distinct}
        return [
            task.episode(example, task.encode(example), response)
            for example, ids in zip(examples, prompts, strict=True)
            for response in responses[ids]
        ]

    def _asked(self, context: Context, examples: Iterable[Row]) -> list[Tokens]:
        """The prompts in the column `sample_from`."""
        encoder, column = PromptEncoder(context.tokenizer), self.config.sample_from
        prompts = [tuple(encoder.encode(_prompt_in(example, column))) for example in examples]
        if (longest := max(map(len, prompts)) + self.config.response_length) > context.data.positions:
            raise UserError(
                f"A text in the column {column!r} has {longest} tokens with its response, but the model has only "
                f"{context.data.positions} positions. Shorten it, or lower `{self.name}.response_length`."
            )
        return prompts

    def _revised(self, context: Context, reviser: RewardEntry, drafts: list[Episode]) -> list[Episode]:
        """As if the policy had written each revision, and ended it. A draft that is left as it is stays itself."""
        function, tokenizer, task = build_reward(context, self, reviser), context.tokenizer, context.task(self.config)
        assert isinstance(function, FunctionReward)

        def revise(share: range) -> list[str | None]:
            texts = function.result(RewardInputs(drafts[share.start : share.stop], tokenizer))
            is_list = isinstance(texts, list | tuple) and len(texts) == len(share)
            if not is_list or not all(isinstance(text, str | None) for text in texts):
                raise UserError(
                    f"`{self.name}.revise` must return a text or None for each response, not {texts!r:.80}."
                )
            return list(texts)

        def episode(draft: Episode, text: str | None) -> Episode:
            if text is None or text == draft.completion:
                return draft
            ids = (*tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True), tokenizer.eos_token_id)
            return replace(task.episode(draft.example, draft.prompt_ids, ids), completion=text)

        return list(map(episode, drafts, across_processes(revise, len(drafts))))

    def _by_rewards(self, context: Context, examples: Any) -> list[Row]:
        episodes = self._candidates(context, examples)
        ranks, size = self.ranks(context, episodes, self.config.max_tokens_per_pass), len(episodes) // len(examples)
        verdicts = []
        for start in range(0, len(episodes), size):
            a, b = self._extremes(range(start, start + size), ranks)
            pair = _pair(episodes[a], episodes[b])
            verdicts.append(pair | {"winner": "tie" if pair["a"] == pair["b"] else winner_of(ranks[a], ranks[b])})
        return verdicts

    def _extremes(self, own: range, ranks: Sequence[Any]) -> Sequence[int]:
        """Of one example's candidates: the best revision and the worst draft, or else the best and the worst."""
        if self.reviser:
            return max(own[::2], key=ranks.__getitem__), min(own[1::2], key=ranks.__getitem__)
        ranked = sorted(own, key=ranks.__getitem__)
        return sorted([ranked[0], ranked[-1]])

    def _by_people(self, context: Context, examples: Any) -> list[Row]:
        ballot, state = context.folder.path / self.name / BALLOT_FILE, PartialState()
        if not on_main_process(ballot.is_file):
            pairs = self._pairs(context, examples)
            if state.is_main_process:
                key_path(ballot).unlink(missing_ok=True)  # of a ballot that was never written, or was deleted
                write_ballot(pairs, ballot, self.recipe.seed)
            state.wait_for_everyone()
        verdicts = read_ballot(ballot, key_path(ballot))
        votes, wanted = sum(row["winner"] is not None for row in verdicts), self.config.min_votes or len(verdicts)
        if votes < min(wanted, len(verdicts)):
            raise Waiting(
                f"{ballot} has {votes} of {len(verdicts)} votes. Write a, b or tie in its `vote` column, and run the "
                f"same command again. To go on with fewer, set `{self.name}.min_votes`."
            )
        return verdicts

    def judge_uses(self, context: Context, hardware: work.Hardware) -> list[JudgeUse]:
        if not (judges := [entry for entry in self.rewards if entry.is_judge]):
            return []
        rows = context.data.prompts(self, "train", self.config.pairs, self._stream)[0]
        return [JudgeUse(entry, rows, len(rows) * self.samples * (2 if self.reviser else 1)) for entry in judges]

    def workload(self, hardware: work.Hardware) -> work.Workload:
        config, frozen = self.config, (work.POLICY, *[work.SCORER] * len(self.reward_needs()))
        return work.Workload(
            (),
            frozen,
            config.batch_size,
            config.response_length,
            sampled=(config.batch_size,) * 2,
            further_parameters=max(self.reward_sizes(*config.judges), default=0),
        )

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        sampled = costs.data.response * self.samples
        scored = (costs.data.prompt + sampled * (2 if self.reviser else 1)) * len(self.reward_needs())
        return self.config.pairs * ((costs.data.prompt + sampled + scored) * costs.body + sampled * costs.head)


def _prompt_in(example: Row, column: str) -> str:
    text, prompt = columns_of(example).get(column), prompt_of(example)
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"`sample_from` needs text in the column {column!r}, and the prompt {prompt!r:.80} has none.")
    if not isinstance(prompt, Chat):
        return text
    messages = list(prompt.messages)
    for last in prompt.turns_of("user")[-1:]:
        messages[last] = messages[last] | {"content": text}
    return prompt.with_messages(messages)


def _pair(a: Episode, b: Episode) -> Row:
    """It names the sides that broke off at the limit, which SFT must not take for whole responses."""
    cut = [side for side, episode in (("a", a), ("b", b)) if not episode.ended]
    return {"prompt": prompt_of(a.example), "a": a.completion, "b": b.completion} | ({CUT_OFF: cut} if cut else {})


STAGE = LabelStage
