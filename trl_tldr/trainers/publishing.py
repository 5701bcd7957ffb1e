"""What a trainer pushes to the Hub: a model card that says how it was trained, and never a token."""

import dataclasses
from numbers import Real
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from trl.trainer.base_trainer import _BaseTrainer

from trl_tldr.cards import Card, on_hub
from trl_tldr.models.compute.forward import SCORE_SKIPS, score_offset
from trl_tldr.models.inspection import bare
from trl_tldr.models.scoring import READS_CHATS
from trl_tldr.models.weights.quantization import quantization_of
from trl_tldr.models.weights.score_heads import OWN_HEAD

NOT_ON_CARDS = ("hub_", "push_to_hub", "output_dir", "logging_dir", "run_name", "model_init_kwargs", "vllm_server_")


class _Secret(str):
    """Pickles as None. `Trainer` pickles its arguments beside the weights, and again while it pushes a checkpoint."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: Any) -> "_Secret":
        return self


class PublishingTrainer(_BaseTrainer):
    @property
    def _published_model(self) -> nn.Module:
        return self.model

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if isinstance(self.args.hub_token, str):
            self.args.hub_token = _Secret(self.args.hub_token)
        super()._save(output_dir, state_dict)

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
            is_adapter=isinstance(model, PeftModel),
            quantization=quantization_of(model),
            score_offset=score_offset(model),
            scored_at_eos=getattr(bare(model).config, SCORE_SKIPS, None) is None,
            is_chat=bool(getattr(bare(model).config, READS_CHATS, None)),
            has_own_head=getattr(bare(model).config, OWN_HEAD, False),
            hub_ids={"base_model": on_hub(base), "datasets": on_hub(dataset_name)},
            tags=(tags,) if isinstance(tags, str) else tuple(tags or ()),
        )
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        Path(self.args.output_dir, "README.md").write_text(card.text(), encoding="utf-8")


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
