"""Frozen weights in 8 or 4 bits, as bitsandbytes stores them."""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from accelerate import PartialState
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE, RECORD_FILE
from trl_tldr.models.weights.paper_format import read_json

Quantization = Literal["8bit", "4bit"]
QUANTIZATION_FILE = "quantization.json"  # beside an adapter: how the weights under it were rounded


def loading_options(quantization: Quantization | dict[str, Any] | None, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`, which then quantises one layer at a time on this process's device."""
    if quantization is None:
        return {}
    if not isinstance(quantization, dict) and quantization not in ("8bit", "4bit"):
        raise UserError(f"`quantization` is {quantization!r}, but must be '8bit', '4bit' or None.")
    if find_spec("bitsandbytes") is None:
        raise UserError("`quantization` needs bitsandbytes, which has no build for this platform.")
    if isinstance(quantization, dict):
        config = BitsAndBytesConfig.from_dict(quantization)
    elif quantization == "8bit":
        config = BitsAndBytesConfig(load_in_8bit=True)
    else:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        config = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    return {"quantization_config": config, "device_map": {"": PartialState().device}}


def quantization_of(model: nn.Module) -> Quantization | None:
    kinds = {type(weight).__name__ for weight in model.parameters()}
    return "8bit" if "Int8Params" in kinds else "4bit" if "Params4bit" in kinds else None


def is_quantized(weight: Tensor) -> bool:
    return type(weight).__name__ in ("Int8Params", "Params4bit")


def save_quantization(model: Any, folder: str | Path) -> None:
    """For the transformers model under an adapter."""
    if quantization_of(model) and (config := getattr(model.config, "quantization_config", None)) is not None:
        dtype = str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")
        settings = config if isinstance(config, dict) else config.to_dict()
        Path(folder, QUANTIZATION_FILE).write_text(json.dumps({"dtype": dtype, "settings": settings}))


def saved_quantization(source: str, revision: str | None) -> dict[str, Any]:
    """The options that load an adapter's base as it was in training. Earlier runs have them only in their recipe."""
    if saved := read_json(source, revision, QUANTIZATION_FILE):
        return {"quantization": saved["settings"], "dtype": getattr(torch, saved["dtype"])}
    recipe = Path(source).resolve().parent / RECIPE_FILE
    is_of_run = recipe.is_file() and Path(source, RECORD_FILE).is_file()
    return {"quantization": yaml.safe_load(recipe.read_bytes()).get("quantization") if is_of_run else None}


def copy_unpacked(quantized: nn.Module, plain: nn.Module) -> None:
    for name, layer in quantized.named_modules():
        if (weight := _unpacked_weight(layer)) is not None:
            own: Any = plain.get_submodule(name)
            own.weight.data = (weight.T if isinstance(own, Conv1D) else weight).to(own.weight).contiguous()


def _unpacked_weight(layer: Any) -> Tensor | None:
    """(outputs, inputs) in fp32, or None for a layer that is not quantised."""
    if type(layer).__name__ == "Linear4bit":
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    return layer.unpacked(torch.float32) if type(layer).__name__ == "WeightOnlyInt8" else None


def set_up_layers(model: nn.Module) -> None:
    """Make quantised layers treat activations as a plain layer would."""
    keep_4bit_trainable(model)
    for module in model.modules():
        if type(module).__name__ == "Linear8bitLt":
            from trl_tldr.models.weights.int8 import WeightOnlyInt8  # bitsandbytes is slow to import, and may be absent

            module.__class__ = WeightOnlyInt8
        if type(module).__name__ in ("WeightOnlyInt8", "Linear4bit"):
            module.register_forward_pre_hook(_follow_autocast)


def _follow_autocast(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """These layers answer in their input's type. After a norm that is fp32 on a GPU, and doubles the KV cache."""
    device = inputs[0].device.type
    return inputs[0].to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else inputs[0]


def keep_4bit_trainable(model: nn.Module) -> None:
    """On a CPU with AVX-512, a first evaluation would repack 4-bit weights for a kernel that has no gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
