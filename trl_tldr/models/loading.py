"""Models and tokenizers from folders or the Hub, and weights back into a live model."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from trl_tldr.errors import UserError
from trl_tldr.models.forward import SCORE_OFFSET, SCORE_SKIPS
from trl_tldr.models.inspection import bare

logger = logging.getLogger(__name__)

PAD_TOKEN = "[PAD]"
# An adapter's folder has no config.json, so a LoRA reward model keeps its scoring keys here.
ADAPTER_SCORING_FILE = "scoring.json"


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    if Path(source).is_dir() and not any(Path(source).glob("*token*")) and not any(Path(source).glob("vocab*")):
        raise UserError(f"The folder '{source}' holds no tokenizer. Name a model's folder, with its tokenizer in it.")
    with _explained(source):
        options = {"trust_remote_code": False, "clean_up_tokenization_spaces": False}  # decode just what was sampled
        return AutoTokenizer.from_pretrained(source, revision=revision, **options)


def require_same_tokens(tokenizer: Any, source: str, revision: str | None = None) -> None:
    """Refuse a model whose own tokenizer gives other ids. Tokens that either has added, such as a pad, may differ."""
    try:
        other = load_tokenizer(source, revision)
    except UserError:
        other = None
    if other is None:
        logger.warning("'%s' has no tokenizer to compare, so it is taken to use the run's.", source)
        return
    ours, added = tokenizer.get_vocab(), other.get_added_vocab()
    if any(ours.get(token) != number for token, number in other.get_vocab().items() if token not in added):
        raise UserError(
            f"'{source}' has another vocabulary than '{tokenizer.name_or_path}'. All models of a run read the same "
            "token ids, so they must share a tokenizer."
        )


def load_policy(source: str, revision: str | None = None) -> Any:
    return _load(AutoModelForCausalLM, source, revision)[0]


def load_reward_model(source: str, revision: str | None = None, *, new_head: bool = False) -> Any:
    """A trained reward model, or with `new_head` a language model under an untrained scalar head."""
    if (Path(source) / "adapter_config.json").is_file():
        return _load_reward_adapter(Path(source))
    model, missing = _load(AutoModelForSequenceClassification, source, revision, num_labels=1)
    if untrained := [name for name in missing if not (new_head and name.startswith("score."))]:
        names = ", ".join(sorted(untrained)[:3])
        raise UserError(
            f"'{source}' is not a trained reward model: it has no fitting weights for {names}. "
            "Give a sequence classifier with one label."
        )
    # Left mapped from its file, the head's one row may be unaligned, and a CPU then rounds unlike it did in training.
    for weight in model.score.parameters() if hasattr(model, "score") else ():
        weight.data = weight.data.clone()
    return model


def _load_reward_adapter(folder: Path) -> Any:
    adapter = PeftConfig.from_pretrained(str(folder))
    base = load_reward_model(adapter.base_model_name_or_path, adapter.revision, new_head=adapter.task_type == "SEQ_CLS")
    if (folder / ADAPTER_SCORING_FILE).is_file():
        base.config.update(json.loads((folder / ADAPTER_SCORING_FILE).read_text()))
    return PeftModel.from_pretrained(base, str(folder))


def save_adapter_scoring(model: nn.Module, folder: str | Path) -> None:
    config = bare(model).config
    keys = {key: getattr(config, key) for key in (SCORE_OFFSET, SCORE_SKIPS) if hasattr(config, key)}
    if isinstance(model, PeftModel):
        (Path(folder) / ADAPTER_SCORING_FILE).write_text(json.dumps(keys))


def add_pad_token(tokenizer: Any, model: nn.Module) -> None:
    """Give the tokenizer a pad token other than EOS, if the model has an embedding row to spare."""
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        return
    if len(tokenizer) < bare(model).config.get_text_config().vocab_size:
        tokenizer.add_special_tokens({"pad_token": PAD_TOKEN})
    else:
        tokenizer.pad_token = tokenizer.eos_token
        logger.warning("No embedding row is free for %s, so EOS pads. Masks come from lengths: EOS trains.", PAD_TOKEN)


def save_weights(model: nn.Module, folder: Path) -> None:
    if isinstance(model, PreTrainedModel | PeftModel):
        model.save_pretrained(folder)
        save_adapter_scoring(model, folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        save_model(model, str(folder / "model.safetensors"))


def load_weights(model: nn.Module, folder: Path) -> None:
    """Restore what `save_pretrained` or `save_weights` wrote, in place."""
    if isinstance(model, PeftModel):
        adapter = model.active_adapter
        weights = load_peft_weights(str(folder if adapter == "default" else folder / adapter), device="cpu")
        set_peft_model_state_dict(model, weights, adapter_name=adapter)
    elif isinstance(model, PreTrainedModel):
        # Names on disk can differ from names in memory (Pythia's LM head does), and only from_pretrained maps them.
        model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())
    else:
        load_model(model, folder / "model.safetensors")


def _load(auto_class: Any, source: str, revision: str | None, **options: Any) -> tuple[Any, list[str]]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # its table of unused and new weights alarms when a head is swapped
    try:
        with _explained(source):
            model, report = auto_class.from_pretrained(
                source,
                revision=revision,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # reported below, with the missing ones
                **options,
            )
    finally:
        transformers.logging.set_verbosity(verbosity)
    missing = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if missing and auto_class is AutoModelForCausalLM:
        raise UserError(f"'{source}' is not a language model: it has no weights for {', '.join(sorted(missing)[:3])}.")
    return model, missing


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load '{source}' as a folder or as a Hub id: {cause}") from error
