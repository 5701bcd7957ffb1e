"""Asking a language model about single responses: for a verdict on each of a rubric's criteria, or for one grade."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from trl_tldr.data.tables import column_key
from trl_tldr.errors import UserError
from trl_tldr.llm import prompts
from trl_tldr.llm.calls import call_all
from trl_tldr.llm.language_model import REPLY_TOKENS, Request
from trl_tldr.llm.ledger import CallFailedError, Ledger
from trl_tldr.llm.loading import make_model
from trl_tldr.llm.marks import GRADE_LEAD, GRADE_OPTIONS, GRADES, NO, YES, Mark, grade_in, met_in, met_schema
from trl_tldr.llm.settings import OF_SERVERS, ModelSettings
from trl_tldr.llm.templates import fill, names_in_braces, placeholders, read_template, words_in_braces
from trl_tldr.records import Row
from trl_tldr.rewards.criteria import Criterion, Rubric, criteria_in, read_rubric, score_of
from trl_tldr.rewards.transcripts import messages_of, transcript

GRADE = Criterion("grade", "", 1.0)  # all that is asked without a rubric
_FILLED_IN = ("prompt", "a", "criterion")  # the placeholders that read no column


@dataclass(frozen=True, kw_only=True)
class GraderSettings(ModelSettings):
    """A judge's settings as far as they bear on one response, and `patience`: seconds to wait for a silent server."""

    mode: Literal["single"] = "single"
    template: str | None = None
    decide_by: Literal["text", "probabilities", None] = None
    patience: float = 600.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "single":
            raise UserError(f"This judge reads each response alone, so its `mode` is `single`, and not {self.mode!r}.")
        if self.decide_by not in ("text", "probabilities", None):
            raise UserError(f"The judge's `decide_by` is {self.decide_by!r}, but must be text or probabilities.")
        if not self.patience >= 0:
            raise UserError(f"The judge's `patience` is {self.patience}, but must be at least 0 seconds.")


class Case(NamedTuple):
    prompt: str
    response: Any  # text or messages
    columns: Mapping[str, Any]


class Assessment(NamedTuple):
    criteria: Rubric  # none if the row has none
    marks: list[Mark]  # one for each
    failure: str | None  # why some call got no answer

    def score(self, less_is_better: bool = False) -> float | None:
        """What could not be read counts as the worst that it could have been."""
        values = [mark.value for mark in self.marks]
        if self.criteria == (GRADE,):
            return values[0] or float(GRADES[-1 if less_is_better else 0])
        return score_of(self.criteria, values, less_is_better) if self.criteria else None

    def verdicts(self) -> list[Row]:
        """As they are logged and saved."""
        return [
            {"name": one.name, "value": mark.value, "reply": mark.reply, "weight": one.weight, "text": one.text}
            for one, mark in zip(self.criteria, self.marks, strict=True)
        ]


class Grader:
    """Each criterion has a call of its own, so that its verdict depends on no other, and is saved by itself."""

    def __init__(self, model: str, rubric: Any, settings: GraderSettings) -> None:
        self.model, self.settings = make_model(model, settings), settings
        self.workers, self.rubric = self.model.workers, None if rubric is None else read_rubric(rubric)
        unused = ("quantization",) if model.startswith("openai:") else (*OF_SERVERS, "patience")
        for spec in fields(settings):
            if spec.name in unused and getattr(settings, spec.name) != spec.default:
                raise UserError(f"The judge's `{spec.name}` means nothing to {model}. Leave it out.")
        if settings.decide_by == "probabilities" and not self.model.decides_by_probabilities:
            raise UserError(f"{model} cannot be made to start its reply, so it must decide by text.")
        self._by_text = settings.decide_by == "text" or not self.model.decides_by_probabilities
        self._template = self._checked(read_template(settings.template))

        texts = [one.text for one in self.rubric] if isinstance(self.rubric, tuple) else []
        self._needed = placeholders(self._template).difference(_FILLED_IN).union(*map(words_in_braces, texts))
        self._named = names_in_braces(self._template).difference(_FILLED_IN).union(*map(names_in_braces, texts))

    def _checked(self, template: str | None) -> str:
        if template is None:
            return prompts.question("single", self._by_text) if self.rubric is None else prompts.CRITERION
        used = placeholders(template)
        if "a" not in used:
            raise UserError("The judge's template lacks {a}, which stands for the response.")
        if self.rubric is not None and "criterion" not in used:
            raise UserError("The judge's template lacks {criterion}, which a rubric needs.")
        if self.rubric is None and "criterion" in used:
            raise UserError("The judge's template has {criterion}, but there is no `rubric` to fill it.")
        return template

    @property
    def columns(self) -> set[str]:
        """Those that it may read."""
        return self._needed | self._named | ({self.rubric} if isinstance(self.rubric, str) else set())

    def check(self, rows: Sequence[tuple[str, Mapping[str, Any]]]) -> list[Rubric]:
        """Refuse now what would fail later. Takes each row's prompt and columns, and gives its criteria."""
        known = {name for _, columns in rows for name in columns}
        listed = f"The columns are {', '.join(sorted(known))}." if known else "They have no further columns."
        if isinstance(self.rubric, str) and known.isdisjoint(_spellings(self.rubric)):
            raise UserError(
                f"The rubric is to come from the column {self.rubric!r}, which the rows lack. {listed} Criteria that "
                "all rows share go in a list."
            )
        meant = self._needed | {name for name in self._named if " " not in name or _resembles(name, known)}
        if missing := [name for name in meant - {"prompt"} if known.isdisjoint(_spellings(name))]:
            raise UserError(
                f"The judge's template or rubric has {{{min(missing)}}}, but the rows have no such column. {listed} If "
                f"it is no placeholder, write it with spaces, as {{ {min(missing)} }}."
            )
        rubrics = [self._read(Case(prompt, "", {**dict.fromkeys(known), **columns}))[0] for prompt, columns in rows]
        if rows and not any(rubrics):
            raise UserError(f"The column {self.rubric!r} is empty in every row, so nothing would be scored.")
        return rubrics

    def assess(self, ledger: Ledger, cases: Sequence[Case], title: str | None = None) -> list[Assessment]:
        """The calls for all cases run together."""
        asked = list(map(self._questions, cases))
        questions = [question for _, own in asked for question in own]
        results = iter(call_all(partial(self._mark, ledger), questions, self.workers, ledger, title))
        assessments = []
        for criteria, _ in asked:
            own = list(islice(results, len(criteria)))
            marks = [one if isinstance(one, Mark) else Mark(None, f"[no answer: {one}]") for one in own]
            failure = next((str(one) for one in own if isinstance(one, CallFailedError)), None)
            assessments.append(Assessment(criteria, marks, failure))
        return assessments

    def _read(self, case: Case) -> tuple[Rubric, dict[str, str]]:
        """Its criteria, and the text of each column that a placeholder names."""
        columns = {**case.columns, "prompt": case.prompt}
        try:
            rubric = criteria_in(_cell(columns, self.rubric)) if isinstance(self.rubric, str) else self.rubric
            texts = {name: text for name in self._needed | self._named if (text := _text(_cell(columns, name)))}
            needed = self._needed | {name for name in self._named if not columns.keys().isdisjoint(_spellings(name))}
            if rubric != () and (empty := needed - texts.keys()):
                raise UserError(f"It has nothing in the column {min(empty)!r}. Fill that in, or remove the row.")
        except UserError as error:
            raise UserError(f"The judge cannot use the row with the prompt {case.prompt[-200:]!r}. {error}") from error
        return (GRADE,) if rubric is None else rubric, texts

    def _questions(self, case: Case) -> tuple[Rubric, list[str]]:
        (criteria, columns), messages = self._read(case), messages_of(case.response)
        template = self._template
        if len(messages) > 1 and self.settings.template is None:
            template = prompts.EPISODE + template
        if self.rubric is not None:
            template = template.rstrip() + (prompts.AS_JSON if self._by_text else prompts.YES_OR_NO)
        texts = columns | {"prompt": case.prompt, "a": transcript(messages)}
        # A column's criteria are data, in which braces mean nothing.
        wordings = (one.text if isinstance(self.rubric, str) else fill(one.text, **columns) for one in criteria)
        return criteria, [fill(template, **texts | {"criterion": wording}) for wording in wordings]

    def _mark(self, ledger: Ledger, question: str) -> Mark:
        temperature, tokens = self.settings.temperature or 0.0, self.settings.max_tokens or REPLY_TOKENS
        if self._by_text:
            schema = None if self.rubric is None else met_schema(tokens)
            request = Request((question,), tokens, temperature, schema=schema)
        else:
            options, lead = (GRADE_OPTIONS, GRADE_LEAD) if self.rubric is None else ((*YES, *NO), "")
            request = Request((question,), 0, temperature, options, lead)
        return (grade_in if self.rubric is None else met_in)(self.model.ask(ledger, request))


def _spellings(column: str) -> tuple[str, str]:
    return column, column_key(column)


def _resembles(name: str, columns: set[str]) -> bool:
    """Whether words in braces are a column's name, perhaps mistyped, unlike `{your reasons}`."""
    return bool(get_close_matches(column_key(name), list(map(column_key, columns)), cutoff=0.8))


def _cell(columns: Mapping[str, Any], name: str) -> Any:
    return next((columns[spelling] for spelling in _spellings(name) if spelling in columns), None)


def _text(cell: Any) -> str:
    """Empty for an empty cell."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, list) and cell and all(isinstance(one, dict) and "role" in one for one in cell):
        return transcript(cell)
    return cell.strip() if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)
