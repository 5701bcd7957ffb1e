"""The recipe's `eval` section."""

from dataclasses import dataclass, fields
from typing import Literal

from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.evaluation.judges.llm import Mode
from trl_tldr.evaluation.judges.settings import JudgeSettings, listed, require_used

LARGEST_POOL = 4096


@dataclass
class EvalConfig:
    """How policies are sampled and measured on the validation split.

    Args:
        temperature: For sampling. The paper's 0.01 is nearly greedy, and 0 is greedy.
        kl_temperature: At which a policy is compared with the SFT model. PPO's, so that the figure matches its logs.
        response_length: Most tokens in a summary.
        max_eval_rows: Use at most this many posts, and this many pairs.
        batch_size: Summaries sampled at once.
        max_tokens_per_pass: Most tokens scored at once. By default, the device and its free memory decide.
        max_cache_tokens: Most tokens in the sampler's KV cache. By default what memory allows, on a CPU at most 20,000.
        judge: Who compares each policy's summaries with the references, such as `openai:MODEL`. Several make a panel.
            The fields that start with `judge_` are those of `JudgeSettings`.
        max_judged_rows: Judge at most this many posts for each policy.
        pool_size: SFT samples for each post, for best-of-n and longest-of-n. None draws none.
        pool_posts: Posts for that pool, and for each PPO checkpoint that was kept. Both use `kl_temperature`.
        gold: A second opinion on those samples, named like a judge. `reward:PATH` scores them; any other compares them
            with the references.
        shown_posts: Posts whose summaries are saved token by token, for the report.
        cnndm_query_length: Most prompt tokens of the comparisons' CNN/DM split, if they have one. None leaves it out.
    """

    temperature: float = 0.01
    kl_temperature: float = 0.7
    response_length: int = 53
    max_eval_rows: int | None = None
    batch_size: int = 32
    max_tokens_per_pass: int | None = None
    max_cache_tokens: int | None = None
    judge: list[str] | str | None = None
    judge_mode: Mode = "pairwise"
    judge_template: str | None = None
    judge_decide_by: Literal["text", "probabilities", None] = None
    judge_temperature: float | None = None
    judge_max_tokens: int = JudgeSettings.max_tokens
    judge_base_url: str | None = None
    judge_workers: int = JudgeSettings.workers
    judge_retries: int = JudgeSettings.retries
    judge_timeout: float = JudgeSettings.timeout
    judge_quantization: Literal["8bit", "4bit", None] = None
    max_judged_rows: int | None = None
    shown_posts: int = 8
    cnndm_query_length: int | None = 1919
    pool_size: int | None = 8
    pool_posts: int = 64
    gold: str | None = None

    @property
    def judges(self) -> list[str]:
        return listed(self.judge)

    @property
    def judge_settings(self) -> JudgeSettings:
        return JudgeSettings(**{spec.name: getattr(self, f"judge_{spec.name}") for spec in fields(JudgeSettings)})

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"`temperature` is {self.temperature}, but must be at least 0.")
        require_used(
            [*self.judges, *(name for name in listed(self.gold) if name not in self.judges)], self.judge_settings
        )
        if self.pool_size is not None and not 2 <= self.pool_size <= LARGEST_POOL:
            raise UserError(f"`pool_size` is {self.pool_size}, but must be from 2 to {LARGEST_POOL:,}, or null.")
        if self.pool_size is None and (self.gold or self.pool_posts != EvalConfig.pool_posts):
            raise UserError("`gold` and `pool_posts` have no effect without a `pool_size`.")
        if self.max_judged_rows is not None and not self.judges:
            raise UserError("`max_judged_rows` needs a `judge`.")
        limits = (
            "max_judged_rows",
            "shown_posts",
            "pool_posts",
            "cnndm_query_length",
            "max_eval_rows",
            "batch_size",
            "max_tokens_per_pass",
            "max_cache_tokens",
        )
        for name in ("kl_temperature", "response_length", *limits):
            require_above_zero(name, getattr(self, name))
