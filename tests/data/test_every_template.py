"""Every chat template that TRL ships is either right or refused by name.

What is right is read from the template's own text and from TRL's marks of what the assistant generates. In these
conversations the assistant's words are OWN1, OWN2 and so on, and everyone else's OTHER1, OTHER2 and so on.
"""

import re
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import real_templates
from data_helpers import summaries
from real_templates import NAMES, assistant, calling, result, user

from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.errors import UserError
from trl_tldr.rollouts.task import Task, stop_tokens
from trl_tldr.trainers.sft import join_tokens

SYSTEM = {"role": "system", "content": "OTHER0"}
CASES = {
    "Dialogue": [user("OTHER1"), assistant("OWN1"), user("OTHER2"), assistant("OWN2")],
    "System prompt": [SYSTEM, user("OTHER1"), assistant("OWN1"), user("OTHER2"), assistant("OWN2")],
    "Reasoning in `<think>` tags": [user("OTHER1"), assistant("<think>\nOWN1\n</think>\n\nOWN2")],
    "Reasoning in a field": [user("OTHER1"), assistant("OWN2", reasoning_content="OWN1")],
    "A tool call": [user("OTHER1"), calling("OWN1")],
    "Two calls at once": [user("OTHER1"), calling("OWN1", "OWN2")],
    "A call, its result and more turns": [
        *(user("OTHER1"), calling("OWN1"), result("OTHER2"), assistant("OWN2"), user("OTHER3"), assistant("OWN3"))
    ],
}
SAMPLE = ("gptoss", "glm4moe", "deepseek_r1_distill", "smollm2")
REFUSAL = re.compile(r"erases (`tool_calls`|reasoning|text)|refused by the chat template: .|no token of its own")
# Here TRL's marks disagree with the template's own prompt about where the assistant starts to write.
MARKED_OTHERWISE = {
    ("diffusion_gemma", "A call, its result and more turns"),  # no header follows a result, so the model writes it
    ("gemma4_v10", "Reasoning in a field"),  # the prompt opens the reasoning
    *product(("laguna", "laguna_v2", "qwen3_5_nothink"), [case for case in CASES if "Reasoning" in case]),  # unmarked
}
EVERY = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in NAMES]
tokenizer_of = cache(real_templates.tokenizer)


def words(text, whose):
    return sorted(set(re.findall(rf"{whose}\d", str(text))))


@cache
def prepared(name, case):
    """The row's prompt and completion, and its mask under `assistant_only_loss`. Or else the refusal."""
    tokenizer = tokenizer_of(name)
    with TemporaryDirectory() as folder:
        try:
            [row], _ = summaries(Path(folder), [{"messages": CASES[case]}], tokenizer=tokenizer)
            mask = join_tokens(ChatEncoder(tokenizer, imitates=True), row)["completion_mask"]
        except UserError as refusal:
            return str(refusal)
    return row["prompt_ids"], row["completion_ids"], mask


def accepted(name):
    return {case: found for case in CASES if not isinstance(found := prepared(name, case), str)}


def rendered(tokenizer, messages, **options):
    with suppress(Exception):
        return tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return ""


def kept(tokenizer, ids, mask):
    return tokenizer.decode([token for token, is_kept in zip(ids, mask, strict=True) if is_kept])


@pytest.mark.parametrize("name", EVERY)
def test_only_what_the_template_cannot_show_is_refused_and_by_name(name):
    for case in CASES.keys() - accepted(name).keys():
        assert REFUSAL.search(prepared(name, case)), case
        text = rendered(tokenizer_of(name), CASES[case])
        assert words(text, "(?:OWN|OTHER)") != words(CASES[case], "(?:OWN|OTHER)"), case


@pytest.mark.parametrize("name", EVERY)
def test_the_mask_holds_all_that_the_assistant_wrote_and_nothing_else(name):
    tokenizer = tokenizer_of(name)
    for case, (prompt, completion, mask) in accepted(name).items():
        learned = kept(tokenizer, prompt + completion, mask)

        assert words(learned, "OWN") == words(CASES[case], "OWN"), case
        assert not words(learned, "OTHER") and not words(tokenizer.decode(completion), "OTHER"), case
        assert words(tokenizer.decode(prompt), "OTHER") == words(CASES[case], "OTHER"), case


@pytest.mark.parametrize("name", EVERY)
def test_the_mask_is_that_of_trls_marks(name):
    """But for space, tags and stop tokens, which TRL's templates put now inside their marks and now outside."""
    tokenizer = tokenizer_of(name)
    variant = real_templates.FOLDER / f"{name.removesuffix('_training')}_training.jinja"
    template = variant.read_text(encoding="utf-8") if variant.is_file() else tokenizer.chat_template
    stops = tokenizer.convert_ids_to_tokens(list(stop_tokens(tokenizer, None)))
    frame = re.compile("|".join([r"\s", "</?think>", *map(re.escape, stops)]))
    for case, (prompt, completion, mask) in accepted(name).items():
        text = rendered(tokenizer, CASES[case], chat_template=template)
        if (name.removesuffix("_training"), case) in MARKED_OTHERWISE:
            continue
        if "endgeneration" in template and text and tokenizer.decode(prompt + completion).startswith(text):
            marked = tokenizer.apply_chat_template(
                CASES[case], chat_template=template, return_dict=True, return_assistant_tokens_mask=True
            )
            theirs = kept(tokenizer, marked["input_ids"], marked["assistant_masks"])
            assert frame.sub("", kept(tokenizer, prompt + completion, mask)) == frame.sub("", theirs), case


@pytest.mark.parametrize("name", EVERY)
def test_a_response_stops_where_its_turn_ends_and_no_sooner(name):
    tokenizer = tokenizer_of(name)
    stops = stop_tokens(tokenizer, None)
    for case, (prompt, completion, mask) in accepted(name).items():
        end = next(at for at, token in enumerate(completion) if token in stops)
        text = Task(tokenizer, tuple, stops, 99).episode({}, tuple(prompt), tuple(completion[: end + 1])).completion

        assert words(text, "OWN") == words(CASES[case][-1], "OWN"), case
        assert mask[len(prompt) + end], case
        after = tokenizer.decode([token for token in completion[end + 1 :] if token != tokenizer.eos_token_id])
        opened = rendered(tokenizer, CASES[case][:1], add_generation_prompt=True)
        assert opened.strip().endswith(after.strip()), case  # nothing, or the next turn's header
        assert not tokenizer.decode(completion[end]).startswith(("</tool", "</function", "</arg")), case


@pytest.mark.slow
def test_the_manual_has_the_counts():
    manual = (Path(__file__).parents[2] / "docs/reference/chats.md").read_text()
    if f"TRL {'.'.join(real_templates.trl.__version__.split('.')[:2])} ships" not in manual:
        pytest.skip("the manual counts the templates of another TRL")
    right = Counter(case for name in NAMES for case in accepted(name))

    assert f"ships {len(NAMES)} templates" in manual
    rows = [f"| {case} | {right[case]} | {len(NAMES) - right[case]} |" for case in CASES]
    assert "\n".join(rows) in manual
