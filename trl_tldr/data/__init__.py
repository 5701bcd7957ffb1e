"""Rows in, token ids out, by the same code for every stage. Importing this loads no heavy library."""

from trl_tldr.data.config import DataConfig
from trl_tldr.data.loading import encode_prompt, load_comparisons, load_completions
from trl_tldr.data.report import DataReport, LengthStats
from trl_tldr.data.sources import check_source

__all__ = [
    "DataConfig",
    "DataReport",
    "LengthStats",
    "check_source",
    "encode_prompt",
    "load_comparisons",
    "load_completions",
]
