"""The names of the plain records that all layers pass around."""

from typing import Any

Row = dict[str, Any]  # one line of a data file or of a run's saved rows, by column
Metrics = dict[str, Any]  # what a stage or an audit measured, by name; it may nest

TEACHER_ALONE = "distillation"  # the `advantage_estimator` of a run that has a teacher and no reward
MOST_LOGGED_CRITERIA = 32  # that get figures of their own, where each row has its own rubric
