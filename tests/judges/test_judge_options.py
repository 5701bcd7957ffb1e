"""A judge's options are declared once, and mean the same as flags and as a recipe's keys."""

from dataclasses import asdict

import pytest

from trl_tldr.cli import make_parser
from trl_tldr.commands.judging import settings_of
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.judges import JudgeSettings

OPTIONS = {
    "mode": "cot",
    "template": "mine.txt",
    "decide_by": "text",
    "temperature": 0.5,
    "max_tokens": 7,
    "base_url": "http://localhost:8080/v1",
    "workers": 3,
    "retries": 0,
    "timeout": 1.5,
    "quantization": "4bit",
    "reasoning_effort": "low",
    "obfuscate_with": "openai:writer",
}
JUDGE = ["judge", "pairs.jsonl", "--judge", "openai:m"]


@pytest.mark.parametrize("joint", ["-", "_"])
def test_every_option_is_a_flag_in_both_spellings(joint):
    flags = [f"--{name.replace('_', joint)}={value}" for name, value in OPTIONS.items()]

    assert asdict(settings_of(make_parser().parse_args([*JUDGE, *flags]))) == OPTIONS


def test_every_option_is_a_key_of_the_evaluation():
    config = EvalConfig(judge=["openai:m", "hf:m"], **{f"judge_{name}": value for name, value in OPTIONS.items()})

    assert asdict(config.judge_settings) == OPTIONS


def test_flags_and_keys_have_the_same_defaults():
    assert settings_of(make_parser().parse_args(JUDGE)) == EvalConfig().judge_settings == JudgeSettings()
