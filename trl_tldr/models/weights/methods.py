"""Which of peft's methods and options end in a plain model, and the refusal of the others before training."""

import copy
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from trl_tldr.errors import UserError
from trl_tldr.models.weights.quantization import quantization_of

# test_peft_options.py trains and exports each. A method that peft adds later is refused until it is listed here.
MERGING_METHODS = frozenset(
    {
        *("ADALORA", "ADAMSS", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "FROD", "GLORA", "GRALORA"),
        *("HIRA", "HRA", "IA3", "LN_TUNING", "LOHA", "LOKR", "LORA", "MISS", "OFT", "OSF", "PACA", "PEANUT", "PSOFT"),
        *("PVERA", "RANDLORA", "ROAD", "SHIRA", "SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA"),
        *("VERA", "WAVEFT"),
    }
)
REFUSED_OPTIONS = {
    "alora_invocation_tokens": "it acts on only some of the tokens",
    "arrow_config": "it chooses among adapters for each token",
    "layer_replication": "the repeated layers are not those of the base model",
    "sample_at_inference": "its outputs are random",
}
# Values of `init_lora_weights` that move a part of each frozen weight into the adapter.
BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def require_mergeable_config(config: Any) -> None:
    """What the config alone tells. peft fails on some of these with an error that names no cause."""
    if (method := config.peft_type.value) not in MERGING_METHODS:
        raise UserError(
            f"{type(config).__name__} ({method}) cannot be merged into a plain model with the trained outputs. Use "
            "LoRA, or another of the methods in docs/reference/models.md."
        )
    for option, reason in REFUSED_OPTIONS.items():
        if getattr(config, option, None):
            raise UserError(f"An adapter with `{option}` cannot be merged into a plain model: {reason}. Leave it out.")


def require_mergeable(model: nn.Module) -> None:
    """Refuse an adapter that no plain model can equal."""
    if not isinstance(model, PeftModel):
        return
    if len(model.active_adapters) > 1:
        raise UserError(f"Several adapters are active: {model.active_adapters}. Choose one with `set_adapter`.")
    config = model.active_peft_config
    require_mergeable_config(config)
    if _adds_bias(config) and (layer := _adapted_layer_without_bias(model)) is not None:
        raise UserError(
            f"This {type(config).__name__} trains a bias for `{layer}`, which has none, so it cannot be merged into a "
            "plain model. Adapt only layers with a bias, or use LoRA without `lora_bias`."
        )


def accept_adapter(model: nn.Module) -> None:
    """Before training: refuse what could not be exported, and see that no initialisation is done twice."""
    require_mergeable(model)
    if isinstance(model, PeftModel) and _is_wrapped_twice(model.get_base_model().get_output_embeddings()):
        raise UserError(
            "peft cannot both save a tied `lm_head` and train some of its tokens, which `chat_template_path` asks for "
            "when it adds tokens. Add them first with `trl.clone_chat_template`, and name them in "
            "`trainable_token_indices`, without `modules_to_save`."
        )
    if isinstance(model, PeftModel) and changes_base(config := model.active_peft_config):
        if quantization_of(model):
            raise UserError(
                f"`init_lora_weights={config.init_lora_weights!r}` changes the frozen weights, and quantised ones "
                "cannot be exported so. Leave it out, or load the model without quantisation."
            )
        # The base is saved as it is now. Loading the adapter, or copying it for a critic, must not change it again.
        settled = copy.copy(config)
        settled.init_lora_weights = True
        model.peft_config[model.active_adapter] = settled


def changes_base(config: Any) -> bool:
    return str(getattr(config, "init_lora_weights", "")).lower().startswith(BASE_CHANGING_INITS)


def trains_base_biases(config: Any) -> bool:
    return getattr(config, "bias", "none") != "none"


def leaves_base_as_it_is(config: Any) -> bool:
    """Whether the weights under this adapter stay those that it was put on."""
    return not (changes_base(config) or trains_base_biases(config) or getattr(config, "kasa_config", None))


def _is_wrapped_twice(head: nn.Module | None) -> bool:
    return head is not None and sum(isinstance(part, AuxiliaryTrainingWrapper) for part in head.modules()) > 1


def _adds_bias(config: Any) -> bool:
    if config.peft_type.value == "GLORA":
        return config.config_D_E != "none" or config.config_C != "none"
    return config.peft_type.value == "BEFT" or getattr(config, "lora_bias", False)


def _adapted_layer_without_bias(model: PeftModel) -> str | None:
    for name, layer in model.get_base_model().named_modules():
        if isinstance(layer, BaseTunerLayer) and getattr(layer.get_base_layer(), "bias", None) is None:
            return name
    return None
