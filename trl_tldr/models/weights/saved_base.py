"""The weights under an adapter, saved beside it when no folder or Hub repository holds them.

That is so for a model that was built or merged in memory, given new tokens, or changed by an adapter's initialisation.
"""

import copy
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from trl_tldr.models.sharding import loading_unsharded
from trl_tldr.models.weights.methods import trains_base_biases
from trl_tldr.models.weights.older_names import add_older_names, edit_json
from trl_tldr.models.weights.pretrained import loading_quietly
from trl_tldr.models.weights.quantization import is_quantized, quantization_of

logger = logging.getLogger(__name__)

ADAPTER_CONFIG_FILE = "adapter_config.json"
BASE_FOLDER = "adapter_base"
PEFT_WRAPPERS = (".base_layer", ".token_adapter", ".original_module")


def adapter_folder(model: PeftModel, folder: Path) -> Path:
    """Where peft puts the active adapter of a model that is saved in `folder`."""
    return folder if model.active_adapter == "default" else folder / model.active_adapter


def note_unchanged_base(model: Any) -> Any:
    """For an adapter over weights that were just loaded, so that no save has to read them again."""
    model.loaded_vocabulary = model.config.get_text_config().vocab_size
    return model


def has_unchanged_base(model: Any) -> bool:
    """Whether that was noted, and no token was added or weight unfrozen since."""
    is_noted = getattr(model, "loaded_vocabulary", None) == model.config.get_text_config().vocab_size
    return is_noted and not unfrozen_weights(model)


def unfrozen_weights(model: PeftModel) -> dict[str, Tensor]:
    """Those that train under the adapter, by their plain names."""
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {plain_name(name): weight for name, weight in trained if model.active_adapter not in name.split(".")}


def save_base_if_changed(model: PeftModel, folder: Path, gathered: Mapping[str, Tensor] | None = None) -> None:
    """After the adapter was saved in `folder`. `gathered` are the weights of a sharded model."""
    place = adapter_folder(model, folder)
    base, inner = place / BASE_FOLDER, model.get_base_model()
    weights = _changed_base(model, gathered or model.state_dict())
    if weights is None:
        if base.is_dir() and base.resolve() != Path(inner.name_or_path).resolve():
            shutil.rmtree(base)  # it was under the adapter that this one has replaced
        return
    _write(inner, weights, base)
    location = {"base_model_name_or_path": str(base.resolve()), "revision": None}
    edit_json(place / ADAPTER_CONFIG_FILE, lambda saved: saved | location)
    logger.info("The weights under the adapter are not those of '%s', so %s holds them.", inner.name_or_path, base)


def _changed_base(model: PeftModel, state: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """The weights under the adapter by their plain names, or None if loading its base gives them."""
    if has_unchanged_base(model):
        return None
    packed = {name for name, weight in model.named_parameters() if is_quantized(weight)}
    live = {name: weight for name, weight in state.items() if weight.is_floating_point() and name not in packed}
    own = {plain_name(name): weight for name, weight in live.items() if not weight.is_meta}
    original = _original_weights(model)
    if original is None:
        return None if quantization_of(model) else own

    # The adapter's own file has the layers that it replaces, and the biases that it trains.
    replaced = {plain_name(name) for name in live if ".original_module" in name and ".token_adapter" not in name}
    has_biases = trains_base_biases(model.active_peft_config)
    for name in own.keys() & original.keys():
        is_in_adapter = name in replaced or (has_biases and name.endswith(".bias"))
        if not is_in_adapter and not _is_same(own[name], original[name]):
            return original | own
    return None


def plain_name(name: str) -> str:
    """Of a peft model's weight, before peft wrapped its layer."""
    for wrapper in PEFT_WRAPPERS:
        name = name.replace(wrapper, "")
    return name.removeprefix("base_model.model.")


def _original_weights(model: PeftModel) -> dict[str, Tensor] | None:
    """Those of the base that the adapter names, mapped from their files. None if it is not on this machine."""
    inner, adapter = model.get_base_model(), model.active_peft_config
    if not adapter.base_model_name_or_path:
        return None
    options: dict[str, Any] = {"revision": adapter.revision, "local_files_only": True}
    try:
        with loading_quietly(), torch.random.fork_rng([]):
            config = inner.config_class.from_pretrained(adapter.base_model_name_or_path, **options)
            if getattr(config, "quantization_config", None):
                return None
            config.num_labels = inner.config.num_labels
            options |= {"config": config, "dtype": "auto", "ignore_mismatched_sizes": True}
            return type(inner).from_pretrained(adapter.base_model_name_or_path, **options).state_dict()
    except (OSError, ValueError, RuntimeError):
        return None


def _is_same(live: Tensor, saved: Tensor) -> bool:
    """Apart from the rounding of a model that was loaded in half precision."""
    live = live.cpu()
    types = dict.fromkeys([live.dtype, torch.bfloat16, torch.float16])
    return any(torch.equal(live, saved.to(dtype).to(live.dtype)) for dtype in types)


def _write(inner: Any, weights: dict[str, Tensor], base: Path) -> None:
    config = copy.deepcopy(inner.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"), loading_unsharded(), torch.random.fork_rng([]):
        plain = type(inner)._from_config(config)
    draft = base.with_name(f".{base.name}")  # the weights may be mapped from the files that these replace
    plain.save_pretrained(draft, state_dict={name: weights[name] for name in plain.state_dict() if name in weights})
    add_older_names(draft)
    shutil.rmtree(base, ignore_errors=True)
    draft.rename(base)
