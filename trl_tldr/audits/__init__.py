"""Metrics from saved rows: win rates, and checks of judges, reward models and length. Importing this loads no torch."""

from trl_tldr.audits.agreement import agreement
from trl_tldr.audits.arena import arena, self_enhancement
from trl_tldr.audits.cartography import cartography
from trl_tldr.audits.length import length_audit, non_length_gain, preference_lengths, reward_and_length
from trl_tldr.audits.overoptimization import best_of_n, best_of_n_kl, longest_of_n, overoptimization
from trl_tldr.audits.position import position_bias
from trl_tldr.audits.report_card import report_card
from trl_tldr.audits.reward_model import reward_analysis
from trl_tldr.audits.self_preference import self_preference
from trl_tldr.audits.verbosity import verbosity_bias, verbosity_pairs
from trl_tldr.audits.win_rates import paired_difference, win_rate

__all__ = [
    "agreement",
    "arena",
    "best_of_n",
    "best_of_n_kl",
    "cartography",
    "length_audit",
    "longest_of_n",
    "non_length_gain",
    "overoptimization",
    "paired_difference",
    "position_bias",
    "preference_lengths",
    "report_card",
    "reward_analysis",
    "reward_and_length",
    "self_enhancement",
    "self_preference",
    "verbosity_bias",
    "verbosity_pairs",
    "win_rate",
]
