import subprocess
import sys

import pytest

from trl_tldr.data import DataConfig
from trl_tldr.errors import UserError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "Q: {question"}, "malformed"),
        ({"template": "Q: {}"}, "not a column name"),
        ({"template": "Q: {0}"}, "not a column name"),
        ({"template": "Q: {row.text}"}, "not a column name"),
        ({"template": "Q: {text!r}"}, "not a column name"),
        ({"template": "Q: {text:>9}"}, "not a column name"),
        ({"template": "Q: {{text}}"}, "no placeholder"),
        ({"columns": {"answer": "completion"}}, "role 'answer'"),
        ({"columns": {"completion": " "}}, "name of a column"),
        ({"columns": {"chosen": "a", "rejected": "A"}}, "two columns"),
        ({"columns": {"prompt": "q", "title": "t"}}, "role 'title'"),
        ({"template": "{q}", "columns": {"prompt": "q"}}, "role 'prompt'"),
        ({"template": "{q}", "truncate_column": "post"}, "Choose from q"),
        ({"truncate_column": "post", "truncation": "drop"}, "cuts nothing"),
        ({"truncation": "left"}, "paragraph, token, drop"),
        ({"max_query_length": 0}, "max_query_length"),
        ({"max_completion_length": -1}, "max_completion_length"),
        ({"max_comparison_length": 1.5}, "max_comparison_length"),
        ({"validation_fraction": 1}, "validation_fraction"),
        ({"validation_fraction": float("nan")}, "validation_fraction"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        DataConfig(**settings)


def test_paper_sets_its_limits_and_takes_overrides():
    assert DataConfig.paper() == DataConfig(max_query_length=512, max_completion_length=53, max_comparison_length=169)
    assert DataConfig.paper(max_completion_length=None).max_completion_length is None


def test_importing_and_checking_a_source_loads_no_heavy_library():
    code = (
        "import sys, trl_tldr.data as data; data.check_source('org/name'); "
        "print({'torch', 'transformers', 'datasets', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
