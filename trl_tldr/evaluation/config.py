"""The settings of the stages that sample and judge."""

from dataclasses import dataclass, field, fields
from typing import TypeVar

from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.evaluation.judges.settings import JudgeSettings, listed, require_used

LARGEST_POOL = 4096

Config = TypeVar("Config")


@dataclass
class SamplingConfig:
    """
    Args:
        temperature: For sampling. 0 is greedy.
        response_length: Most tokens in a response. By default the online stages' longest, where they set one.
        batch_size: Responses sampled at once.
        max_tokens_per_pass: Most tokens scored at once. By default, the device and its free memory decide.
        max_cache_tokens: Most tokens in the sampler's KV cache. By default what memory allows, on a CPU at most 20,000.
    """

    temperature: float = 0.01
    response_length: int = 53
    batch_size: int = 32
    max_tokens_per_pass: int | None = None
    max_cache_tokens: int | None = None

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"`temperature` is {self.temperature}, but must be at least 0.")
        for name in ("response_length", "batch_size", "max_tokens_per_pass", "max_cache_tokens"):
            require_above_zero(name, getattr(self, name))


def _with_judge_keys(config: type[Config]) -> type[Config]:
    for spec in fields(JudgeSettings):
        config.__annotations__[f"judge_{spec.name}"] = spec.type
        setattr(config, f"judge_{spec.name}", field(default=spec.default, metadata=spec.metadata))
    return config


@dataclass
@_with_judge_keys
class JudgingConfig(SamplingConfig):
    """It also has each field of `JudgeSettings`, with `judge_` before its name. Read those from `judge_settings`.

    Args:
        judge: `openai:MODEL`, `hf:MODEL`, `trained:FOLDER` or `reward:FOLDER`, or a list of them for a panel.
    """

    judge: list[str] | str | None = None

    @property
    def judges(self) -> list[str]:
        return listed(self.judge)

    @property
    def judge_settings(self) -> JudgeSettings:
        return JudgeSettings(**{spec.name: getattr(self, f"judge_{spec.name}") for spec in fields(JudgeSettings)})

    def all_judges(self) -> list[str]:
        return self.judges

    def __post_init__(self) -> None:
        super().__post_init__()
        require_used(self.all_judges(), self.judge_settings)


@dataclass
class EvalConfig(JudgingConfig):
    """How policies are measured on the validation split. The judge compares each one's responses with the references.

    Args:
        prompts: A test set, in place of the validation prompts: a file, a folder or a Hub id. It gives its test or
            validation split, or else its only one. The other keys of `data` apply to it.
        kl_temperature: At which a policy is compared with its start. It is PPO's, so that the figure matches its logs.
        max_eval_rows: Use at most this many prompts, and this many pairs.
        max_judged_rows: Judge at most this many prompts for each policy.
        judge_check_rows: Validation comparisons for the judge's report card. Null trusts the judge unchecked.
        pool_size: Further samples for each prompt, for best-of-n, longest-of-n and pass@k. Null draws none.
        pool_prompts: Prompts for those, and for each checkpoint that was kept. Both use `kl_temperature`.
        gold: A second opinion on the pool and the checkpoints. A stage of the kind reward, or `reward:PATH`, scores
            them. Any other judge compares them with the references.
        shown_prompts: Prompts whose responses are saved token by token, for the report.
        cnndm_query_length: Most prompt tokens of the comparisons' CNN/DM split, if they have one. Null leaves it out.
    """

    prompts: str | None = None
    kl_temperature: float = 0.7
    max_eval_rows: int | None = None
    max_judged_rows: int | None = None
    judge_check_rows: int | None = 100
    shown_prompts: int = 8
    cnndm_query_length: int | None = 1919
    pool_size: int | None = 8
    pool_prompts: int = 64
    gold: str | None = None

    @property
    def gold_stage(self) -> str | None:
        return None if self.gold is None or ":" in self.gold else self.gold

    def all_judges(self) -> list[str]:
        return [*self.judges, *(name for name in listed(self.gold) if name not in (*self.judges, self.gold_stage))]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool_size is not None and not 2 <= self.pool_size <= LARGEST_POOL:
            raise UserError(f"`pool_size` is {self.pool_size}, but must be from 2 to {LARGEST_POOL:,}, or null.")
        if self.pool_size is None and (self.gold or self.pool_prompts != EvalConfig.pool_prompts):
            raise UserError("`gold` and `pool_prompts` have no effect without a `pool_size`.")
        if self.max_judged_rows is not None and not self.judges:
            raise UserError("`max_judged_rows` needs a `judge`.")
        if self.judge_check_rows != EvalConfig.judge_check_rows and not self.judges:
            raise UserError("`judge_check_rows` needs a `judge`.")
        for name in ("kl_temperature", "max_judged_rows", "shown_prompts", "pool_prompts", "cnndm_query_length"):
            require_above_zero(name, getattr(self, name))
        for name in ("max_eval_rows", "judge_check_rows"):
            require_above_zero(name, getattr(self, name))
