"""The bytes that one device holds in a stage. docs/memory.md compares them with measurements."""

from dataclasses import dataclass
from typing import Literal

from trl_tldr.models.compute.costs import LAYERS_WITHOUT_GRADIENT, LIKELY, activation_bytes, head_bytes, layer_bytes
from trl_tldr.pipeline.sizing.shapes import Shape

GIB = 2**30
QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.516}  # NF4 has 4 bits, and an 8-bit scale for every 64 weights
CPU_RUNTIME_BYTES = 0.2 * GIB  # tokenizer, data and the maths libraries' buffers
GPU_ALLOCATOR_SLACK = 1.05  # a guess


@dataclass(frozen=True)
class Hardware:
    device: Literal["gpu", "cpu"] = "gpu"
    processes: int = 1
    engine: Literal["ddp", "zero2", "zero3", "fsdp2"] = "ddp"
    has_bf16: bool = True

    @property
    def shards_weights(self) -> bool:
        return self.engine in ("zero3", "fsdp2")


@dataclass(frozen=True)
class Load:
    """What a stage asks of a device.

    Args:
        trained: For each model that trains, whether it has an LM head.
        frozen: Likewise. Under LoRA both are adapters, over `separate` further backbones beside the shared one.
        adapter: The parameters of one, or 0 if all weights train.
        pass_tokens: In the largest pass, of which the LM head reads `head_tokens`.
        cache_tokens: In the sampler's KV cache.
    """

    shape: Shape
    trained: tuple[bool, ...]
    frozen: tuple[bool, ...]
    pass_tokens: int
    head_tokens: int
    cache_tokens: int = 0
    adapter: int = 0
    quantization: str | None = None
    separate: tuple[Shape, ...] = ()
    further_parameters: int = 0  # of whole frozen models from elsewhere, in fp32
    half: bool = False
    checkpointing: bool = False
    optimizer_bytes: int = 8
    offloads: bool = False
    starts_unsharded: bool = False  # SFT measures its model before an engine divides it


@dataclass(frozen=True)
class Memory:
    """In bytes. The peak is under their sum, because gradients and the cache are never held together."""

    weights: float
    optimizer: float  # with the gradients
    activations: float
    cache: float
    peak: float


def memory_of(load: Load, hardware: Hardware) -> Memory:
    weights = _weights(load, hardware) + 4 * load.further_parameters
    gradients, state = _gradients_and_state(load, hardware)
    activations = _training_pass(load, hardware) if load.trained else _scoring_pass(load)
    cache = _cache(load)
    visitors = _visitors(load, hardware)
    phases = [
        weights + state + gradients + activations,
        weights + state + visitors + cache + _layer_without_gradient(load),
    ]
    if load.starts_unsharded:
        phases.append(_backbone(load, load.shape) if load.adapter else 4 * _parameters(load.shape, True))
    if hardware.device == "gpu":
        peak = GPU_ALLOCATOR_SLACK * max(phases)
    else:  # while a backbone loads, its file is mapped beside it
        mapped = load.shape.stored_bytes * _parameters(load.shape, True)
        peak = CPU_RUNTIME_BYTES + max(*phases, _backbone(load, load.shape) + mapped if load.adapter else 0)
    return Memory(weights + visitors, gradients + state, activations, cache, peak)


def _parameters(shape: Shape, with_head: bool) -> int:
    return shape.backbone + (shape.own_head if with_head else 0)


def _itemsize(load: Load) -> int:
    return 2 if load.half else 4


def _backbone(load: Load, shape: Shape) -> float:
    plain = _itemsize(load)
    in_linears = QUANTIZED_BYTES[load.quantization] if load.quantization else plain
    return in_linears * shape.linear + plain * (_parameters(shape, True) - shape.linear)


def _weights(load: Load, hardware: Hardware) -> float:
    if load.adapter:
        backbones = sum(_backbone(load, shape) for shape in (load.shape, *load.separate))
        return backbones / _weight_shards(load, hardware) + 4 * load.adapter * len(load.trained + load.frozen)
    is_cast = load.trained and hardware.engine != "ddp"
    size = _itemsize(load) if is_cast else 4
    trained = sum(_parameters(load.shape, head) for head in load.trained)
    frozen = 0 if load.offloads else sum(_frozen(load, hardware, head) for head in load.frozen)
    trained_size = 4 if hardware.engine == "fsdp2" else size
    return trained_size * trained / _weight_shards(load, hardware) + frozen


def _frozen(load: Load, hardware: Hardware, with_head: bool) -> float:
    """Its matrices are held as they are multiplied. An engine rounds its embeddings too."""
    parameters = _parameters(load.shape, with_head)
    matrices = load.shape.linear + (load.shape.own_head if with_head else 0)
    rounded = matrices if hardware.engine == "ddp" else parameters
    return _itemsize(load) * rounded + 4 * (parameters - rounded)


def _weight_shards(load: Load, hardware: Hardware) -> int:
    return hardware.processes if load.trained and hardware.shards_weights else 1


def _visitors(load: Load, hardware: Hardware) -> float:
    """Whole models that are there only for a rollout: an offloaded one, and the copy of a sharded policy."""
    is_gathered = load.cache_tokens > 0 and _weight_shards(load, hardware) > 1
    return _frozen(load, hardware, True) * sum([load.offloads, is_gathered])


def _gradients_and_state(load: Load, hardware: Hardware) -> tuple[float, float]:
    trained = sum(load.adapter or _parameters(load.shape, head) for head in load.trained)
    if hardware.engine == "ddp":
        buckets = 4 * trained if hardware.processes > 1 else 0
        return 4 * trained, load.optimizer_bytes * trained + buckets
    fp32_copy = 0 if hardware.engine == "fsdp2" else 4
    return 4 * trained / hardware.processes, (load.optimizer_bytes + fp32_copy) * trained / hardware.processes


def _unpacked_weight(load: Load) -> float:
    largest = max(inputs * outputs for inputs, outputs in load.shape.linears.values())
    return largest * _itemsize(load) if load.quantization else 0


def _layer_without_gradient(load: Load) -> float:
    layer = load.pass_tokens * layer_bytes(load.shape, _itemsize(load), LIKELY)
    return LAYERS_WITHOUT_GRADIENT * layer + _unpacked_weight(load)


def _scoring_pass(load: Load) -> float:
    """Evaluation's KL holds five tables of logits."""
    return max(_layer_without_gradient(load), 5 * 4 * load.head_tokens * load.shape.vocabulary)


def _training_pass(load: Load, hardware: Hardware) -> float:
    shape, size, on_gpu = load.shape, _itemsize(load), hardware.device == "gpu"
    residual = size if load.adapter else 4  # under autocast it has the embeddings' type
    per_token = activation_bytes(shape, size, LIKELY, load.checkpointing, residual)
    kept = load.pass_tokens * per_token.kept
    in_layer = load.pass_tokens * per_token.in_backward + _unpacked_weight(load)
    in_head = head_bytes(load.head_tokens * shape.vocabulary, size, LIKELY, on_cpu=not on_gpu)
    casts = size * (shape.linear + shape.head) if load.half and not load.adapter and hardware.engine == "ddp" else 0
    table_gradient = 4 * shape.head if on_gpu and not load.adapter else 0
    return kept + max(in_head, in_layer) + casts + table_gradient


def _cache(load: Load) -> float:
    per_token = load.shape.layers * load.shape.key_width * 2 * _itemsize(load)
    return per_token * load.cache_tokens
