"""What a trainer pushes to the Hub: a model card that says how it was trained, and never a token or a local path."""

import dataclasses
import logging
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from numbers import Real
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from huggingface_hub import HfApi
from peft import PeftModel
from torch import Tensor, nn
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress
from trl.trainer.base_trainer import _BaseTrainer

from trl_tldr.models.compute.forward import SCORE_SKIPS, score_offset
from trl_tldr.models.inspection import bare
from trl_tldr.models.scoring import READS_CHATS
from trl_tldr.models.weights.older_names import add_older_names
from trl_tldr.models.weights.quantization import quantization_of, save_quantization
from trl_tldr.models.weights.score_heads import OWN_HEAD
from trl_tldr.publish.card_files import CARD_FILE, write_card
from trl_tldr.publish.cards import Card, on_hub
from trl_tldr.publish.repositories import Repository, open_repository
from trl_tldr.publish.tracker_callbacks import repair_trackers
from trl_tldr.publish.uploads import gather, goes_merged

NOT_ON_CARDS = (
    "hub_",
    "push_to_hub",
    "output_dir",
    "logging_dir",
    "run_name",
    "model_init_kwargs",
    "vllm_server_",
    "trackio_",
)

logger = logging.getLogger(__name__)


class _Secret(str):
    """Pickles as None. `Trainer` pickles its arguments beside the weights, and again while it pushes a checkpoint."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Secret":
        return self


def _set_adapter_aside(folder: Path) -> None:
    """One that an earlier run left would be loaded, and pushed, in place of the whole model beside it."""
    if (folder / "adapter_config.json").is_file():
        aside = Path(mkdtemp(dir=folder, prefix="earlier-adapter-"))
        for file in chain(*map(folder.glob, ("adapter_*", "scoring.json", "quantization.json"))):
            file.rename(aside / file.name)
        logger.info("An earlier run's adapter is now in %s.", aside)


@contextmanager
def _card_untouched(folder: Path) -> Iterator[None]:
    """peft writes its own card, with the base model's path, or edits the one that it finds."""
    file = folder / CARD_FILE
    card = file.read_bytes() if file.is_file() else None
    try:
        yield
    finally:
        if card is None:
            file.unlink(missing_ok=True)
        elif card != file.read_bytes():
            file.write_bytes(card)


def _report_failure(job: Future[Any]) -> None:
    """Of a push that nobody waits for."""
    if (error := job.exception()) is not None:
        logger.warning("A push to the Hub failed, and the local files are intact: %s", " ".join(str(error).split()))


class PublishingTrainer(_BaseTrainer):
    push_in_progress: Any = None

    @cached_property
    def _uploads(self) -> ThreadPoolExecutor:
        """One at a time, so that the newest model is the one that stays."""
        return ThreadPoolExecutor(max_workers=1)

    def add_callback(self, callback: Any) -> None:
        """`Trainer` calls this once it has made its trackers, too."""
        super().add_callback(callback)
        repair_trackers(self.callback_handler.callbacks)

    @property
    def _published_model(self) -> nn.Module:
        return self.model

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = _Secret(self.args.hub_token)
        if not self.args.should_save:
            super()._save(output_dir, state_dict)
            return
        folder = Path(output_dir or self.args.output_dir)
        with _card_untouched(folder):
            super()._save(output_dir, state_dict)
        add_older_names(folder)
        if isinstance(self._published_model, PeftModel):
            save_quantization(bare(self._published_model), folder)
        else:
            _set_adapter_aside(folder)

    def init_hf_repo(self, token: str | None = None) -> None:
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(self.args.output_dir).absolute().name
            api = HfApi(token=token or self.args.hub_token)
            self.hub_model_id: Any = open_repository(api, name, self.args.hub_private_repo)
            self._repository(token).require_own()

    def _repository(self, token: str | None = None, revision: str | None = None) -> Repository:
        args = self.args
        api = HfApi(token=token or args.hub_token)
        revision = revision or args.hub_revision
        return Repository(api, self.hub_model_id, Path(args.output_dir), revision, is_named=bool(args.hub_model_id))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Upload the model, its tokenizer and its card, and nothing else in the output folder."""
        if self.hub_model_id is None or private:
            self.args.hub_private_repo = self.args.hub_private_repo if private is None else private
            self.init_hf_repo(token=token)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card)
        self._finish_current_push()
        job = self._start_upload(gather(Path(self.args.output_dir)), commit_message, token, revision)
        if blocking:
            return job.result()
        job.add_done_callback(_report_failure)
        return job

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, checkpoint = self.args, Path(checkpoint_folder)
        if not self.is_world_process_zero() or args.hub_strategy == HubStrategy.END:
            return
        running = self.push_in_progress.jobs if self.push_in_progress and not self.push_in_progress.is_done() else []
        if args.hub_always_push or args.hub_strategy == HubStrategy.ALL_CHECKPOINTS or not running:
            names = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
            draft = gather(Path(args.output_dir), checkpoint, names.get(args.hub_strategy))
            job = self._start_upload(draft, f"Step {self.state.global_step}")
            job.add_done_callback(_report_failure)
            self.push_in_progress = PushInProgress([*running, job])

    def _start_upload(
        self, draft: Any, message: str | None, token: str | None = None, revision: str | None = None
    ) -> Future[Any]:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        return self._uploads.submit(self._repository(token, revision).upload, draft, message)

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        if not self.is_world_process_zero():
            return
        model, stage, settings = self._published_model, self._name.lower(), _plain_settings(self.args)
        defaults = {spec.name: spec.default for spec in dataclasses.fields(self.args)}
        base, logs = bare(model).config.name_or_path, self.state.log_history
        rows = len(self.train_dataset) if hasattr(self.train_dataset, "__len__") else None
        card = Card(
            kind=stage,
            source=self.hub_model_id or self.args.hub_model_id or model_name or Path(self.args.output_dir).name,
            base_model=base,
            data={"dataset": dataset_name or getattr(self.train_dataset, "dataset_name", None), "rows": rows},
            recipe={stage: {name: value for name, value in settings.items() if value != defaults[name]}},
            settings={f"{stage}.{name}": value for name, value in settings.items()},
            results={name: float(value) for log in logs for name, value in log.items() if isinstance(value, Real)},
            is_adapter=isinstance(model, PeftModel) and not goes_merged(base),
            quantization=quantization_of(model),
            score_offset=score_offset(model),
            scored_at_eos=getattr(bare(model).config, SCORE_SKIPS, None) is None,
            is_chat=bool(getattr(bare(model).config, READS_CHATS, None)),
            has_own_head=getattr(bare(model).config, OWN_HEAD, False),
            hub_ids={"base_model": on_hub(base), "datasets": on_hub(dataset_name)},
            tags=(tags,) if isinstance(tags, str) else tuple(tags or ()),
        )
        write_card(Path(self.args.output_dir), card.text())


def _plain_settings(args: Any) -> dict[str, Any]:
    """The fields that hold a number or a word, without subclasses such as enums."""
    settings: dict[str, Any] = {}
    for name in (spec.name for spec in dataclasses.fields(args) if not spec.name.startswith(NOT_ON_CARDS)):
        value = getattr(getattr(args, name), "value", getattr(args, name))
        if value is None or isinstance(value, bool):
            settings[name] = value
        elif kind := next((kind for kind in (int, float, str) if isinstance(value, kind)), None):
            settings[name] = kind(value)
    return settings
