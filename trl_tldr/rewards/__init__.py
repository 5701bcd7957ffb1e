"""Models and functions that score responses, for training and evaluation alike."""

from trl_tldr.rewards.by_models import log_perplexity, relevance
from trl_tldr.rewards.classifier import Classifier
from trl_tldr.rewards.copies import own_words
from trl_tldr.rewards.instructions import follows_instructions, instruction_verdicts
from trl_tldr.rewards.judge import JudgeReward
from trl_tldr.rewards.lexicon import positive_by_lexicon
from trl_tldr.rewards.numbers import correct_number
from trl_tldr.rewards.revisions import meet_instructions
from trl_tldr.rewards.variations import vary_instructions

__all__ = [
    "Classifier",
    "JudgeReward",
    "correct_number",
    "follows_instructions",
    "instruction_verdicts",
    "log_perplexity",
    "meet_instructions",
    "own_words",
    "positive_by_lexicon",
    "relevance",
    "vary_instructions",
]
