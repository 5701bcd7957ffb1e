"""What goes to the Hub: a model that loads elsewhere, and no path of this machine."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trl_tldr.models.weights.export import ACTIVE_ADAPTER_FILE, PlainModel
from trl_tldr.models.weights.loading import adapter_config
from trl_tldr.models.weights.older_names import add_older_names, edit_json
from trl_tldr.publish.card_files import CARD_FILE
from trl_tldr.publish.cards import on_hub, without_folders

# The files that loading a model reads. Any other is the user's: it is not uploaded, and not deleted from a repository.
WEIGHTS = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
SETTINGS = re.compile(
    r"""(config|generation_config|adapter_config|(video_pre|pre)?processor_config|scoring|quantization)\.json
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json | (vocab|merges)\.txt
    | (tokenizer|spiece|spm|sentencepiece|sentencepiece\.bpe|tiktoken)\.model | [^/]+\.tiktoken
    | chat_template\.(jinja|json) | additional_chat_templates/[^/]+\.jinja""",
    re.VERBOSE,
)
NOT_OF_CHECKPOINTS = shutil.ignore_patterns("training_args.bin", CARD_FILE)
WITH_PATHS = ("config.json", "adapter_config.json", "tokenizer_config.json", "trainer_state.json")


def is_model_file(name: str) -> bool:
    return bool(WEIGHTS.fullmatch(name) or SETTINGS.fullmatch(name))


def model_files(folder: Path) -> dict[str, Path]:
    """By their names in a repository."""
    found = sorted([*folder.glob("*"), *folder.glob("additional_chat_templates/*")])
    named = {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}
    # Other weights in the folder are an earlier run's.
    stem = "adapter_model" if "adapter_config.json" in named else "model"
    weights = {name: file for name, file in named.items() if WEIGHTS.fullmatch(name) and name.startswith(stem)}
    return weights | {name: file for name, file in named.items() if SETTINGS.fullmatch(name)}


def goes_merged(base: str) -> bool:
    """Whether an adapter over this base is pushed as a whole model, because nobody else has the base."""
    return Path(base).exists() or not (on_hub(base) or base.replace("-", "").replace(".", "").isalnum())


def gather(folder: Path, checkpoint: Path | None = None, checkpoint_name: str | None = None) -> TemporaryDirectory[str]:
    """A copy of what to upload: the model in `folder`, or that of a `checkpoint`, which goes too if it has a name."""
    draft, source = TemporaryDirectory(dir=folder, prefix=".upload-"), checkpoint or folder
    adapter, is_in_subfolder = adapter_config(str(source)), (source / ACTIVE_ADAPTER_FILE).is_file()
    if is_in_subfolder or (adapter is not None and goes_merged(adapter.base_model_name_or_path)):
        PlainModel.load(str(source)).write(Path(draft.name))
    else:
        for name, file in model_files(source).items():
            (copy := Path(draft.name, name)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
        add_older_names(draft.name)  # an earlier release saved without them
    if (folder / CARD_FILE).is_file():
        shutil.copyfile(folder / CARD_FILE, Path(draft.name, CARD_FILE))
    if checkpoint is not None and checkpoint_name is not None:
        shutil.copytree(checkpoint, Path(draft.name, checkpoint_name), ignore=NOT_OF_CHECKPOINTS)
    for name in WITH_PATHS:
        for file in Path(draft.name).rglob(name):
            edit_json(file, _without_paths)
    return draft


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    return without_folders(value) if key.endswith(("path", "_file", "checkpoint", "_dir")) else value
