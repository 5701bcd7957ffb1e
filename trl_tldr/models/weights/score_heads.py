"""A scalar head on any language model's backbone, also where transformers has no class for that."""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from trl_tldr.errors import UserError
from trl_tldr.models.inspection import backbone_of, unwrap_model
from trl_tldr.models.sharding import loading_unsharded

OWN_HEAD = "has_generic_score_head"  # a key in the config.json of a scorer that only this package can load
# What transformers, peft and accelerate read to learn how a model was loaded.
LOADING_NOTES = (
    *("name_or_path", "loaded_revision", "hf_device_map", "hf_quantizer", "quantization_method"),
    *("is_quantized", "is_loaded_in_8bit", "is_loaded_in_4bit"),
)


def needs_own_head(config: Any) -> bool:
    """Whether transformers lacks a classifier that is this language model's backbone under a `score`."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return True
    if issubclass(
        classifier := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)], GenericForSequenceClassification
    ):
        return False
    with torch.device("meta"), loading_unsharded():
        built = classifier._from_config(copy.deepcopy(config))
    return {name for name, _ in built.named_children()} != {built.base_model_prefix, "score"}


def saved_class(config: Any) -> Any:
    """The class of a sequence classifier that was saved with this config."""
    is_known = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not getattr(config, OWN_HEAD, False)
    if not is_known and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(
            f"{type(config).__name__} ({config.model_type}) is not supported: transformers loads it neither as a "
            "language model nor as a sequence classifier."
        )
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)] if is_known else _own_class(config.__class__)


def scorer_over(language_model: Any) -> Any:
    """The language model's own backbone under an untrained scalar head."""
    config, backbone = unwrap_model(language_model).config, backbone_of(language_model)
    config.num_labels = 1
    if needs_own_head(config):
        setattr(config, OWN_HEAD, True)
    with torch.device("meta"), loading_unsharded():
        scorer = saved_class(config)._from_config(config)
    setattr(scorer, scorer.base_model_prefix, backbone)
    scorer.config, scorer.score = config, nn.Linear(scorer.score.in_features, 1, bias=False, device=backbone.device)
    nn.init.normal_(scorer.score.weight, std=getattr(config, "initializer_range", None) or 0.02)
    vars(scorer).update({name: value for name, value in vars(language_model).items() if name in LOADING_NOTES})
    return scorer.eval()


@cache
def _own_class(config_class: type) -> Any:
    language_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    family: Any = next(base for base in language_class.__mro__[1:] if issubclass(base, PreTrainedModel))

    def build(scorer: Any, config: Any) -> None:
        family.__init__(scorer, config)
        language_model = language_class(config)
        setattr(scorer, scorer.base_model_prefix, backbone_of(language_model))
        scorer.num_labels = 1
        scorer.score = nn.Linear(language_model.get_output_embeddings().in_features, 1, bias=False)
        scorer.post_init()

    members = {"__init__": build, "__module__": family.__module__, "_tied_weights_keys": None}
    members |= {"config_class": config_class, "base_model_prefix": family.base_model_prefix or "model"}
    name = language_class.__name__.partition("For")[0] + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, family), members)
