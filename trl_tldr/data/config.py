"""The recipe's `data` section."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from trl_tldr.data.tables import column_key
from trl_tldr.data.templates import Draft, template_fields
from trl_tldr.errors import UserError

Truncation = Literal["paragraph", "token", "drop"]

PAPER_QUERY_LENGTH = 512
PROMPT_ROLES = ("prompt", "subreddit", "title", "post", "article")
JUDGED_SOURCES = ("comparisons", "feedback")  # whose responses may be bad ones, and so are no references
SOURCES = ("prompts", "completions", *JUDGED_SOURCES)
COMPLETION_ROLES = ("completion", "chosen", "rejected")
RATING_ROLES = ("label", "responses", "scores", "ranks")
TRAINERS_COLUMNS = ("prompt", "completion", "messages", "prompt_ids", "completion_ids", "input_ids", "attention_mask")


@dataclass
class DataConfig:
    """Where the rows are and how they become tokens.

    Args:
        completions: Prompts, each with a completion to imitate: a Hub id, a folder with a file or shards per split, one
            file, or `bundled:summaries`.
        comparisons: Preference pairs or rankings, likewise, or `bundled:comparisons`, or a judge's verdicts. A list
            joins several.
        feedback: For KTO: responses with a `label` that says good or bad, or pairs, which give one of each.
        template: Prompt text with `{column}` placeholders. By default, the paper's template for each row's schema.
        columns: Maps a role (`prompt`, `completion`, `chosen`, `rejected`, `label`, `responses`, `scores`, `ranks` or a
            template field) to your column.
        truncate_column: The field that may be cut to fit `max_query_length`, or `prompt` for a whole prompt or a
            conversation. By default, only the post or article in the paper's templates is.
        max_query_length: Most tokens in a prompt. By default 512 for a prompt with a field to cut, and else the
            model's limit. A longer prompt without such a field is dropped.
        truncation: What that field loses: trailing paragraphs, trailing tokens, or nothing, so that its row is dropped
            (`drop`).
        leading_space: Put a space between a prompt and a completion that have no whitespace between them.
        append_eos: End each completion with the EOS token.
        max_completion_length: Most tokens in a completion, EOS included. Longer rows are dropped, never cut.
        max_comparison_length: The same for either side of a pair, and for a response in `feedback`.
        validation_fraction: Share of prompts held out from a source that has no validation split.
        reward_columns: Further columns of `completions` that are kept, as text, for PPO's reward functions.
        prompts: For online stages and the evaluation. They need no responses, and reward functions get all their
            columns. By default, those of `completions`, or else of `comparisons` or `feedback`.
        augment: A function, as `file.py:name`, that turns each training and validation row of `prompts` into any number
            of rows.
        chat: Put text through the chat template too, as a message of the user's. Conversations always are.
        chat_template: Take the template from this model or .jinja file.
        system_prompt: For conversations that have none.
        chat_template_kwargs: Variables for the template. A row's own win.
    """

    completions: str | None = None
    comparisons: list[str] | str | None = None
    template: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    truncate_column: str | None = None
    max_query_length: int | None = None
    truncation: Truncation = "paragraph"
    leading_space: bool = True
    append_eos: bool = True
    max_completion_length: int | None = None
    max_comparison_length: int | None = None
    validation_fraction: float = 0.05
    reward_columns: list[str] = field(default_factory=list)
    prompts: str | None = None
    chat: bool = False
    chat_template: str | None = None
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    augment: str | None = None
    feedback: str | None = None

    def __post_init__(self) -> None:
        self._check_ranges()
        self._check_columns()
        self._check_truncation()

    @classmethod
    def paper(cls, **overrides: Any) -> "DataConfig":
        """The paper's settings. Its completion limits are the longest in its data under Pythia's tokenizer."""
        settings: dict[str, Any] = {"max_completion_length": 53, "max_comparison_length": 169}
        return cls(**{"max_query_length": PAPER_QUERY_LENGTH, **settings, **overrides})

    def sources(self, name: str) -> list[str]:
        """Those of one of `SOURCES`."""
        given = getattr(self, name)
        return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]

    @property
    def prompt_source(self) -> str:
        return next(filter(self.sources, SOURCES), "prompts")

    def column(self, role: str) -> str:
        """The lower-cased name of the column that plays `role`."""
        return column_key(self.columns.get(role, role))

    @property
    def reward_keys(self) -> list[str]:
        """The names under which `reward_columns` are kept."""
        return [column_key(name) for name in self.reward_columns]

    def prompt_fields(self) -> list[str]:
        """The fields that a prompt can be built from."""
        if self.template is not None:
            return template_fields(self.template)
        return ["prompt"] if "prompt" in self.columns else list(PROMPT_ROLES)

    def cut_field(self) -> str | None:
        """The field that `truncate_column` names, directly or by its column."""
        name = column_key(self.truncate_column or "")
        return next((role for role in self.prompt_fields() if name in (role, self.column(role))), None)

    def query_limit(self, draft: Draft) -> int | None:
        """Most tokens in this prompt. None leaves that to the model."""
        return self.max_query_length or (PAPER_QUERY_LENGTH if draft.may_cut else None)

    def _check_ranges(self) -> None:
        for name in ("max_query_length", "max_completion_length", "max_comparison_length"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise UserError(f"`{name}` is {value!r}. Give a whole number of tokens, 1 or more.")
        if len(set(sources := self.sources("comparisons"))) < len(sources) or self.comparisons == []:
            raise UserError(f"`comparisons` is {sources}. List one source or more, each once.")
        if not 0 <= self.validation_fraction < 1:
            raise UserError(f"`validation_fraction` is {self.validation_fraction}. Give at least 0 and less than 1.")

    def _check_columns(self) -> None:
        roles = [*self.prompt_fields(), *COMPLETION_ROLES, *RATING_ROLES]
        for role, column in self.columns.items():
            if role not in roles:
                raise UserError(
                    f"`columns` has the role {role!r}, which nothing would read. Write `role: your column`; with "
                    f"these settings the roles are {', '.join(roles)}."
                )
            if not isinstance(column, str) or not column.strip():
                raise UserError(f"`columns` maps {role!r} to {column!r}. Give the name of a column.")
        for name in self.reward_keys:
            if name in TRAINERS_COLUMNS:
                raise UserError(f"`reward_columns` has {name!r}, a name that PPO uses itself. Rename that column.")
        if self.reward_columns and self.prompts:
            raise UserError(
                "`reward_columns` is for `completions`. Rewards get every column of `prompts`, so remove it."
            )
        if self.augment and not self.prompts:
            raise UserError("`augment` changes the rows of `prompts`, which is not set.")
        if self.column("chosen") == self.column("rejected"):
            raise UserError(f"`columns` reads chosen and rejected from {self.column('chosen')!r}. Name two columns.")

    def _check_truncation(self) -> None:
        if self.truncation not in get_args(Truncation):
            raise UserError(f"`truncation` is {self.truncation!r}. Choose from {', '.join(get_args(Truncation))}.")
        if self.truncate_column is None:
            return
        if self.truncation == "drop":
            raise UserError("`truncate_column` is set, but `truncation: drop` cuts nothing. Remove one of the two.")
        if self.cut_field() is None:
            raise UserError(
                f"`truncate_column` is {self.truncate_column!r}, which is not a field of the prompt. "
                f"Choose from {', '.join(self.prompt_fields())}."
            )
