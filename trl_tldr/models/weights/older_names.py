"""Settings that transformers 5 has renamed, saved so that programs built on transformers 4 can read them too.

llama.cpp's converter is one. Without these names it fails, or takes a default for the model's own value.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROPE_NAMES = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
GPT_NEOX_ROPE_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def add_older_names(folder: str | Path) -> None:
    """To the model and the tokenizer that were saved in `folder`. transformers 5 loads them as before."""
    edit_json(Path(folder, "config.json"), _model_config)
    edit_json(Path(folder, "tokenizer_config.json"), _tokenizer_config)


def edit_json(file: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    if not file.is_file():
        return
    saved = json.loads(file.read_text(encoding="utf-8"))
    if (edited := edit(saved)) != saved:
        file.write_text(json.dumps(edited, indent=2) + "\n", encoding="utf-8")


def _model_config(config: dict[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_parameters") or {}
    names = GPT_NEOX_ROPE_NAMES if config.get("model_type") == "gpt_neox" else ROPE_NAMES
    return config | {older: rope[name] for name, older in names.items() if name in rope}


def _tokenizer_config(config: dict[str, Any]) -> dict[str, Any]:
    config = dict(config)
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a mapping under this name
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    return config
