"""DPO's reference where TRL's would not be the starting model.

TRL switches a new adapter off, copies the matrices of a given one, and loads a whole model again from its files.
"""

from typing import Any

from peft import PeftModel, get_peft_model
from torch import nn
from transformers import set_seed
from trl.trainer.utils import create_model_from_path

from trl_tldr.errors import UserError
from trl_tldr.models.inspection import has_experts, unwrap_model
from trl_tldr.models.weights.methods import accept_adapter, leaves_base_as_it_is, require_mergeable_config
from trl_tldr.models.weights.roles import frozen_reference
from trl_tldr.trainers.engines import engine_of


def with_adapter(model: Any, peft_config: Any, quantization_config: Any, args: Any) -> PeftModel:
    """What TRL would make of these arguments, in time for it to be copied."""
    require_mergeable_config(peft_config)
    if isinstance(model, PeftModel):
        raise UserError("`model` already has an adapter, and `peft_config` asks for another. Give only one.")
    if quantization_config is not None and not isinstance(model, str):
        raise UserError("`quantization_config` needs `model` as a folder or Hub id, and it is loaded already.")
    set_seed(args.seed)
    if isinstance(model, str):
        options = {"trust_remote_code": getattr(args, "trust_remote_code", False)} | (args.model_init_kwargs or {})
        if quantization_config is not None:
            options["quantization_config"] = quantization_config
        if args.world_size > 1:
            options["device_map"] = None
        model = create_model_from_path(model, **options)
    return get_peft_model(model, peft_config)


def starting_copy(model: Any, args: Any) -> nn.Module | None:
    """A frozen copy of the model as it is now, or None where TRL's own reference is that."""
    if not isinstance(model, nn.Module):
        return None
    engine = engine_of(args)
    is_divided = engine is not None and engine.shards_weights
    if not isinstance(model, PeftModel):  # it may have changed since it was loaded, as by merging an adapter
        return None if is_divided or args.precompute_ref_log_probs else frozen_reference(model, share=False)
    is_copied = _is_copied_whole_by_trl(model)
    accept_adapter(model)
    if is_copied:
        return None
    if is_divided and not has_experts(model):
        raise UserError("Under ZeRO-3 or FSDP, DPO with this adapter needs the starting model as `ref_model`.")
    return unwrap_model(frozen_reference(model))


def _is_copied_whole_by_trl(model: PeftModel) -> bool:
    config = model.active_peft_config
    if config.peft_type.value != "LORA" or not leaves_base_as_it_is(config):  # others may keep more than weights
        return False
    if has_experts(model):  # peft would put the copy on other layers
        return False
    return all(".default." in name for name, weight in model.named_parameters() if weight.requires_grad)
