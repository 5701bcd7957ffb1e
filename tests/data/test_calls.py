"""Reading calls, and writing what follows them, under every template that TRL can parse."""

from types import SimpleNamespace

import pytest
import real_templates
from real_templates import calling, user
from trl import GRPOTrainer
from trl.chat_template_utils import add_response_schema, get_training_chat_template, is_chat_template_prefix_preserving

from trl_tldr.data.chat.borrowing import borrow_template
from trl_tldr.data.chat.calls import CallParser, after_results
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.errors import UserError

FAMILIES = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "qwen3_6",
    "llama3_1",
    "gptoss",
    "glm4moe",
    "gemma4",
    "nemotron_3_nano",
]
RESULTS = [{"role": "tool", "name": "lookup", "content": "Rain, 3 degrees."}]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_is_read_and_its_result_follows_as_in_trl(name):
    tokenizer = real_templates.tokenizer(name)
    template = ChatEncoder(tokenizer)
    asked, [turn] = template.split(Chat([user("Weather?")]), [Chat([calling("Oslo")])])
    turn = turn[: next((at + 1 for at, token in enumerate(turn) if token == template.turns.end_of_call), None)]

    message, is_malformed = CallParser(tokenizer, template).read(turn, asked, None)
    ours = after_results(template, RESULTS, {})

    assert [call["function"] for call in message["tool_calls"]] == [{"name": "lookup", "arguments": {"city": "Oslo"}}]
    assert not is_malformed and tokenizer.response_template is None and ours[0] == template.turns.end_of_call
    if "eos_token_ids" in GRPOTrainer._get_tool_suffix_ids.__code__.co_names:  # earlier releases cut at EOS alone
        training = None if is_chat_template_prefix_preserving(tokenizer) else get_training_chat_template(tokenizer)
        trainer = SimpleNamespace(processing_class=tokenizer, _tokenizer=tokenizer, chat_template=training)
        vars(trainer).update(_is_vlm=False, chat_template_kwargs={}, eos_token_ids=template.turns.ends)
        assert tokenizer.decode(ours[1:]) == tokenizer.decode(GRPOTrainer._get_tool_suffix_ids(trainer, RESULTS))


def test_a_changed_template_is_parsed_by_how_it_writes_calls():
    tokenizer = real_templates.tokenizer("qwen2_5")
    tokenizer.chat_template = tokenizer.chat_template.replace("You are Qwen", "You are someone")
    with pytest.raises(ValueError):
        add_response_schema(tokenizer)
    before, turn = map(tokenizer.encode, ["<|im_start|>assistant\n", '<tool_call>\n{"name": "f"}\n</tool_call>'])

    message, _ = CallParser(tokenizer, ChatEncoder(tokenizer)).read(turn, before, None)

    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}


def test_a_call_that_is_only_mentioned_in_reasoning_is_none():
    tokenizer = real_templates.tokenizer("qwen3")
    before, turn = map(
        tokenizer.encode, ["<|im_start|>assistant\n", "<think>\nNo <tool_call>.\n</think>\n\nHi.<|im_end|>"]
    )

    message, is_malformed = CallParser(tokenizer, ChatEncoder(tokenizer)).read(turn, before, None)

    assert message["content"] == "Hi." and not is_malformed


def test_a_template_is_borrowed_from_trl_by_name():
    tokenizer = real_templates.tokenizer("gemma")
    with pytest.raises(UserError, match=r"no such template. It has .*qwen2_5"):
        borrow_template(tokenizer, "trl:../qwen")

    borrow_template(tokenizer, "trl:qwen2_5")

    assert tokenizer.chat_template == real_templates.tokenizer("qwen2_5").chat_template
