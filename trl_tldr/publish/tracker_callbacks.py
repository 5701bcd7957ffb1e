"""Repairs to transformers' tracker callbacks: none publishes unasked, and MLflow keeps every figure in its run."""

import copy
from functools import cached_property
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import DVCLiveCallback, MLflowCallback, WandbCallback

from trl_tldr.errors import UserError
from trl_tldr.publish.trackers import MLflowNames


class _WithoutTheHub(TrainerCallback):
    """To log the model, these save it through a plain `Trainer`, which would push the whole output folder."""

    def on_train_end(self, args: Any, *others: Any, **kwargs: Any) -> Any:
        args = copy.copy(args)
        args.push_to_hub, args.hub_token = False, None
        return super().on_train_end(args, *others, **kwargs)


class Wandb(_WithoutTheHub, WandbCallback):
    pass


class DVCLive(_WithoutTheHub, DVCLiveCallback):
    pass


class MLflow(MLflowCallback):
    _own_run: Any = None

    @cached_property
    def _names(self) -> MLflowNames:
        return MLflowNames()

    def setup(self, args: Any, state: Any, model: Any) -> None:
        super().setup(args, state, model)
        self._own_run = self._ml_flow.active_run() if state.is_world_process_zero else None

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, model: Any = None, **kwargs: Any) -> None:
        if not self._initialized:
            self.setup(args, state, model)
        logs = self._names.fit(logs)
        if self._own_run is None or self._ml_flow.active_run() is not None:
            super().on_log(args, state, control, logs, model, **kwargs)
            return
        with self._ml_flow.start_run(self._own_run.info.run_id):  # after training, MLflow would start a nameless run
            super().on_log(args, state, control, logs, model, **kwargs)

    def __del__(self) -> None:
        """The parent ends whichever run is open when it is collected, which can be the next trainer's."""
        own, active = self._own_run, self._ml_flow.active_run()
        if own is not None and active is not None and own.info.run_id == active.info.run_id:
            super().__del__()


REPAIRED = {WandbCallback: Wandb, DVCLiveCallback: DVCLive, MLflowCallback: MLflow}


def repair_trackers(callbacks: list[Any]) -> None:
    """In place, since a callback that the user has made holds their settings."""
    for callback in callbacks:
        if type(callback) in REPAIRED:
            callback.__class__ = REPAIRED[type(callback)]


def keep_trackio_local(args: Any) -> None:
    """Left at None, this field makes transformers copy the whole Trackio project into a new, public Space."""
    if args.trackio_static_space_id is None:
        args.trackio_static_space_id = False
    if args.trackio_static_space_id and args.hub_private_repo:
        raise UserError(
            "`hub_private_repo` is set, but the Space of `trackio_static_space_id` is always public. For a private "
            "dashboard, name a Space in `trackio_space_id` instead."
        )
