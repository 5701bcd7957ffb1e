"""Judges: what decides which of two answers is better. Importing this loads no torch."""

from trl_tldr.evaluation.judges.base import Judge, Panel, Verdict
from trl_tldr.evaluation.judges.judging import judge_pairs
from trl_tldr.evaluation.judges.llm import LLMJudge
from trl_tldr.evaluation.judges.settings import JudgeSettings, make_judge
from trl_tldr.llm.ledger import Ledger

__all__ = ["Judge", "JudgeSettings", "LLMJudge", "Ledger", "Panel", "Verdict", "judge_pairs", "make_judge"]
