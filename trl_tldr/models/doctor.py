"""The self-checks of training, run on request, with what each fast path gains."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import PartialState
from huggingface_hub import constants as hub_settings
from transformers import AutoModelForCausalLM, Qwen2Config

from trl_tldr.errors import UserError, is_out_of_memory
from trl_tldr.models.compute import checks, routes
from trl_tldr.models.compute.budget import USABLE_SHARE, release_memory, tokens_that_fit
from trl_tldr.models.compute.compiling import COMPILED
from trl_tldr.models.compute.forward import is_head_verified, logits_at
from trl_tldr.models.compute.head import BLOCKWISE_HEAD, stats_from_logits, stats_from_states
from trl_tldr.models.compute.layers import layer_options, layers_of
from trl_tldr.models.compute.layout import Kernel, lay_out
from trl_tldr.models.compute.shortcuts import has_plain_head
from trl_tldr.models.devices import free_bytes, has_native_bf16, has_triton
from trl_tldr.models.generation import native, step_weights
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.generation.state import GenerationState
from trl_tldr.models.inspection import backbone_of, computes_in, overriding
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import load_policy
from trl_tldr.models.weights.merging import merged
from trl_tldr.version import __version__

LIBRARIES = ("torch", "triton", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "deepspeed")
SECONDS_PER_TIMING = 0.5
ROOM_FOR_WIDE_MODEL = 4 * 2**30  # bytes; it has 0.6 billion weights
NO_ROOM = {"status": "not checked", "error": "the device has too little free memory for this check"}

Result = TypeVar("Result")


class Path(NamedTuple):
    """A fast path. `fast` runs it on some work, and `plain` does that work the way that `against` names."""

    name: str
    against: str
    obstacle: str | None
    is_verified: Callable[[], object]
    fast: Callable[[], object]
    plain: Callable[[], object]


def examine(source: str | None = None) -> dict[str, Any]:
    device, dtype = PartialState().device, torch.bfloat16 if has_native_bf16() else torch.float32
    model = _load(source, device, dtype)
    sequences = _workload(model, device)
    with overriding(checks.logger, disabled=True), overriding(routes.logger, disabled=True):  # the report says it all
        training = [*routes.KERNELS, BLOCKWISE_HEAD, COMPILED]
        results = _results(model, training, partial(_training_paths, model, sequences))
        with torch.no_grad():
            sampling = [native.SLOTS, native.FLASH_SLOTS, native.GRAPH]
            results += _results(model, sampling, partial(_sampling_paths, model, sequences))
            results += _results(model, [step_weights.INTEGERS], lambda: [_int8_path(model)])
    return {
        "ok": all(result["status"] != "failed" for result in results),
        "checks": results,
        "model": source or "A small random model",
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "dtype": str(dtype).removeprefix("torch."),
        "versions": _versions(),
    }


def _load(source: str | None, device: torch.device, dtype: torch.dtype) -> Any:
    model = _random_model(device, dtype) if source is None else merged(load_policy(source, dtype=dtype))
    needed, free = model.get_memory_footprint(), free_bytes(device)
    if model.device != device and needed > USABLE_SHARE * free:
        raise UserError(
            f"The weights of {source} take {needed / 2**30:.1f} GiB, and the device has {free / 2**30:.1f} free. "
            "Name a smaller model of the same family, or none."
        )
    model.to(device).requires_grad_(False).eval().enable_input_require_grads()
    return model


def _results(model: Any, names: list[str], find_paths: Callable[[], list[Path]]) -> list[dict[str, Any]]:
    """Finding out which paths apply runs the model too."""
    if (paths := _if_it_fits(find_paths)) is None:
        return [{"name": name, **NO_ROOM, "speedup": None, "against": None} for name in names]
    return [_result(model, path) for path in paths]


def _if_it_fits(work: Callable[[], Result]) -> Result | None:
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_memory()
    return None


def _result(model: Any, path: Path) -> dict[str, Any]:
    result: dict[str, Any] = {
        "name": path.name,
        "status": "unavailable",
        "error": path.obstacle,
        "speedup": None,
        "against": path.against,
    }
    if path.obstacle:
        return result

    def check_and_time() -> None:
        path.is_verified()
        if path.name not in checks.failed_paths(backbone_of(model)):
            result["speedup"] = round(_seconds(path.plain, model.device) / _seconds(path.fast, model.device), 2)

    def verdict() -> dict[str, Any]:
        fault = checks.run_check(model, check_and_time) or checks.failed_paths(backbone_of(model)).get(path.name)
        return {"status": "failed" if fault else "ok", "error": fault}

    outcome = _if_it_fits(verdict) or NO_ROOM
    return result | outcome


def _training_paths(model: Any, sequences: Sequences) -> list[Path]:
    (device, dtype), backbone, unfit = computes_in(model), backbone_of(model), routes.why_not_packed(model)

    def train(kernel: Kernel | None) -> None:
        layout = lay_out(sequences, kernel, device)
        logits_at(model, layout, layout.token_indices[:, -1]).sum().backward()

    def train_compiled(compiler: Any) -> None:
        kernel = routes.kernel_for(model)
        with layer_options([model], compiler=compiler):
            train(kernel)

    def score(is_fast: bool) -> None:
        head, tokens = model.get_output_embeddings(), torch.zeros(int(sequences.lengths().sum()), device=device).long()
        states = torch.ones(len(tokens), head.in_features, device=device, dtype=dtype, requires_grad=True)
        stats = (
            stats_from_states(head, states, tokens, 0.7) if is_fast else stats_from_logits(head(states), tokens, 0.7)
        )
        stats.logprobs.sum().backward()

    paths = [
        Path(
            name,
            "padded rows",
            unfit or (routes.why_not_flash(backbone, device, dtype) if name == routes.FLASH else None),
            partial(routes.is_kernel_verified, model, name),
            partial(train, kernel),
            partial(train, None),
        )
        for name, kernel in routes.KERNELS.items()
    ]
    odd_head = None if has_plain_head(model) else "the model scales or caps its logits"
    compiled, plain = partial(train_compiled, ("inductor", None)), partial(train_compiled, None)
    return [
        *paths,
        Path(
            BLOCKWISE_HEAD,
            "whole logits",
            odd_head,
            partial(is_head_verified, model),
            partial(score, True),
            partial(score, False),
        ),
        Path(COMPILED, "plain layers", _why_no_compiler(backbone, device), compiled, compiled, plain),
    ]


def _why_no_compiler(backbone: Any, device: torch.device) -> str | None:
    if len(layers_of(backbone)) < 2:
        return "transformers does not mark the model's layers, or it has only one"
    if device.type == "cuda":
        return None if has_triton(device) else "it needs Triton, and an Ampere GPU or later"
    compilers = (os.environ.get("CXX"), "g++", "clang++", "cl")
    return None if any(shutil.which(name) for name in compilers if name) else "it needs a C++ compiler"


def _sampling_paths(model: Any, sequences: Sequences) -> list[Path]:
    sampler, device = native.NativeSampler(model, len(sequences)), computes_in(model)[0]
    noise = draw_noise(len(sequences), len(sequences.completions[0]), [0])

    def sample(backend: native.DecodeBackend) -> None:
        with sampler.decoder(backend, sequences.prompts, GenerationState(noise, 1.0, (), device), torch.inf) as decoder:
            decoder.run()

    best, kernel, slots = sampler.backend(), routes.kernel_for(model), native.DecodeBackend(slots=True)
    unfit = None if kernel else "it needs a packed pass"
    no_slots = unfit or (None if best.slots else f"it needs {native.SLOTS}")
    no_flash = no_slots or (None if kernel is routes.KERNELS[routes.FLASH] else f"it needs {routes.FLASH}")
    no_graph = no_slots or (None if device.type == "cuda" else "it needs an NVIDIA GPU")
    rows = [
        (native.SLOTS, "a padded batch", unfit, slots, native.DecodeBackend()),
        (native.FLASH_SLOTS, "masks", no_flash, best._replace(flash=True), best._replace(flash=False)),
        (native.GRAPH, "launching each kernel", no_graph, best._replace(graph=True), best._replace(graph=False)),
    ]
    return [
        Path(name, against, obstacle, sampler.backend, partial(sample, fast), partial(sample, plain))
        for name, against, obstacle, fast, plain in rows
    ]


def _int8_path(model: Any) -> Path:
    """On one layer of the model's width, and a step of 8 responses."""
    (device, dtype), width = computes_in(model), model.get_output_embeddings().weight.shape[1]
    if find_spec("bitsandbytes") is None or not step_weights.has_integer_product(device):
        return Path(
            step_weights.INTEGERS, "unpacking", "it needs bitsandbytes, and an NVIDIA GPU or AVX-512 VNNI", *[list] * 3
        )
    with overriding(
        hub_settings, HF_HUB_OFFLINE=True
    ):  # on some CPUs, importing bitsandbytes asks the Hub for a kernel
        from trl_tldr.models.weights.int8 import WeightOnlyInt8

    layer = WeightOnlyInt8(width, 4 * width, bias=False, has_fp16_weights=False).to(device)
    inputs = torch.ones(8, width, device=device, dtype=dtype)
    is_verified = partial(step_weights.is_product_verified, model, [layer])
    return Path(
        step_weights.INTEGERS,
        "unpacking",
        None,
        is_verified,
        partial(layer.integer_product, inputs),
        partial(layer, inputs),
    )


def _random_model(device: torch.device, dtype: torch.dtype) -> Any:
    """It has grouped heads, and a sliding window in half of its layers."""
    width, layers = (256, 4) if device.type == "cpu" or free_bytes(device) < ROOM_FOR_WIDE_MODEL else (2048, 8)
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "vocab_size": 32 * width,
    }
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    windows = {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": layers // 2}
    settings: dict[str, Any] = sizes | heads | windows
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(Qwen2Config(**settings), dtype=dtype)


def _workload(model: Any, device: torch.device) -> Sequences:
    """Prompts with four completions each, in the proportions of TL;DR. Padded, they fit the free memory."""
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    prompts, length = (2, 8) if device.type == "cpu" else (8, 32)
    length = min(length, getattr(config, "max_position_embeddings", 11 * length) // 11)
    while prompts * length > 2 and 4 * prompts * 11 * length > tokens_that_fit([model], keeps_activations=True):
        prompts, length = (prompts // 2, length) if prompts > 1 else (prompts, length // 2)
    drawn = (
        torch.randint(config.vocab_size, shape, generator=generator).tolist()
        for shape in ((prompts, 10 * length), (4 * prompts, length))
    )
    return Sequences.of(4 * next(drawn), next(drawn))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs, after one that warms up."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < SECONDS_PER_TIMING:
        started = time.perf_counter()
        work()
        torch.zeros(1, device=device).item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _versions() -> dict[str, str]:
    versions = {"trl_tldr": __version__, "python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
