"""The shape of a model that is not loaded, from its config alone."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from trl_tldr.models.compute.shapes import BackboneShape
from trl_tldr.models.inspection import backbone_of, setting_of
from trl_tldr.models.sharding import loading_unsharded
from trl_tldr.models.weights import paper_format
from trl_tldr.models.weights.loading import adapter_config, explained
from trl_tldr.models.weights.score_heads import saved_class

# Width, layers, heads and vocabulary, so that the shipped recipes need no network.
PYTHIAS = {
    "14m": (128, 6, 4, 50304),
    "70m": (512, 6, 8, 50304),
    "160m": (768, 12, 12, 50304),
    "410m": (1024, 24, 16, 50304),
    "1b": (2048, 16, 8, 50304),
    "1.4b": (2048, 24, 16, 50304),
    "2.8b": (2560, 32, 32, 50304),
    "6.9b": (4096, 32, 32, 50432),
    "12b": (5120, 36, 40, 50688),
}


@dataclass(frozen=True)
class Shape(BackboneShape):
    """With the sizes that a plan cannot take from a loaded model's memory."""

    vocabulary: int
    key_width: int
    linears: dict[str, tuple[int, int]]  # the two sizes of each in the backbone. They can be adapted or quantised
    backbone: int  # parameters, embeddings included
    own_head: int  # parameters; none if it is tied to the embeddings
    stored_bytes: int  # for a parameter in the checkpoint

    @property
    def linear(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linears.values())

    @property
    def head(self) -> int:
        return self.width * self.vocabulary

    def adapter(self, rank: int, targets: str | list[str]) -> int:
        endings = ("",) if targets == "all-linear" else tuple(f".{name}" for name in targets)
        return rank * sum(sum(sizes) for name, sizes in self.linears.items() if f".{name}".endswith(endings))


@cache
def shape_of(source: str, revision: str | None = None) -> Shape:
    config = _config(source, revision)
    stored_bytes = (config.dtype or torch.float32).itemsize
    with explained(source), loading_unsharded(), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    text, head, backbone = config.get_text_config(), model.get_output_embeddings(), backbone_of(model)
    measured = BackboneShape.of(backbone)
    heads = getattr(text, "num_attention_heads", 1)
    head_width = setting_of(model, "head_dim") or head.in_features // heads
    linears = {name: layer for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    return Shape(
        width=head.in_features,
        layers=text.num_hidden_layers,
        multiplied_weights=measured.multiplied_weights,
        product_widths=measured.product_widths,
        vocabulary=head.out_features,
        key_width=head_width * (setting_of(model, "num_key_value_heads") or heads),
        linears={name: (layer.weight.shape[0], layer.weight.shape[1]) for name, layer in linears.items()},
        backbone=backbone.num_parameters(),
        own_head=model.num_parameters() - backbone.num_parameters(),
        stored_bytes=stored_bytes,
    )


@cache
def parameters_of(source: str, revision: str | None = None) -> int:
    """Of any language model or classifier."""
    config = _config(source, revision)
    is_classifier = "SequenceClassification" in str(config.architectures)
    with explained(source), loading_unsharded(), torch.device("meta"):
        model = saved_class(config)._from_config(config) if is_classifier else AutoModelForCausalLM.from_config(config)
    return model.num_parameters()


def _config(source: str, revision: str | None) -> Any:
    size = source.removeprefix("EleutherAI/pythia-").removesuffix("-deduped")
    if size in PYTHIAS and size != source and not Path(source).exists():
        width, layers, heads, vocabulary = PYTHIAS[size]
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        return AutoConfig.for_model(
            "gpt_neox", num_attention_heads=heads, vocab_size=vocabulary, dtype="float16", **sizes
        )
    if (adapter := adapter_config(source, revision)) is not None:
        return _config(adapter.base_model_name_or_path, adapter.revision)
    with explained(source):
        return paper_format.classifier_config(source, revision) or AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
