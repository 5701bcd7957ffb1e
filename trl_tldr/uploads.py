"""What goes to the Hub: a model that loads elsewhere, and no path of this machine."""

import glob
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trl_tldr.cards import on_hub, without_folders
from trl_tldr.errors import UserError
from trl_tldr.models.weights.export import export
from trl_tldr.models.weights.loading import adapter_config

# Whatever else is in the folder stays local: logs, samples, the critic, pickled arguments and the user's own files.
MODEL_FILES = (
    *(
        "README.md",
        "config.json",
        "generation_config.json",
        "scoring.json",
        "quantization.json",
        "*processor_config.json",
    ),
    *("model*.safetensors*", "adapter_model.*", "adapter_config.json", "tokenizer*", "vocab*", "merges.txt", "*.model"),
    *("*.tiktoken", "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*"),
)
NOT_OF_CHECKPOINTS = shutil.ignore_patterns("training_args.bin", "README.md", "sizes.json")
WITH_PATHS = ("config.json", "adapter_config.json", "tokenizer_config.json", "trainer_state.json")


def goes_merged(base: str) -> bool:
    """Whether an adapter over this base is pushed as a whole model, because nobody else has the base."""
    return Path(base).exists() or not (on_hub(base) or base.replace("-", "").replace(".", "").isalnum())


def gather(folder: Path, checkpoint: Path | None = None, checkpoint_name: str | None = None) -> TemporaryDirectory[str]:
    """A copy of what to upload: the model in `folder`, or that of a `checkpoint`, which goes too if it has a name."""
    draft, source = TemporaryDirectory(dir=folder, prefix=".upload-"), checkpoint or folder
    if (adapter := adapter_config(str(source))) is not None and goes_merged(adapter.base_model_name_or_path):
        export(str(source), Path(draft.name))
        files = list(folder.glob("README.md"))
        source = folder
    else:
        files = [file for pattern in MODEL_FILES for file in source.glob(pattern) if file.is_file()]
        files = [file for file in files if adapter is None or not file.match("model*.safetensors*")]  # an earlier run's
        files = [file for file in files if checkpoint is None or file.name != "README.md"]  # peft's names the base
    for file in files:
        (copy := draft.name / file.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copy(file, copy)
    if checkpoint is not None and checkpoint_name is not None:
        shutil.copytree(checkpoint, Path(draft.name, checkpoint_name), ignore=NOT_OF_CHECKPOINTS)
    for file in (file for name in WITH_PATHS for file in Path(draft.name).rglob(name)):
        if (public := _without_paths(saved := json.loads(file.read_text(encoding="utf-8")))) != saved:
            file.write_text(json.dumps(public, indent=2), encoding="utf-8")
    return draft


def open_repository(api: Any, name: str, private: bool | None) -> str:
    """Its full id. It is made if need be."""
    repository = api.create_repo(name, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repository).private:
        raise UserError(f"'{repository}' exists and is public. Make it private on the Hub, or choose another name.")
    return repository


def upload(
    api: Any, draft: TemporaryDirectory[str], repository: str, revision: str | None, message: str | None, kept: Any = ()
) -> Any:
    """In one commit, which also deletes every other file but those whose paths start with one of `kept`."""
    with draft as folder:
        if revision not in (None, "main") and not str(revision).startswith("refs/"):
            api.create_branch(repository, branch=revision, exist_ok=True)
        earlier = api.list_repo_files(repository, revision=revision)
        stale = [glob.escape(name) for name in earlier if not name.startswith((".gitattributes", *kept))]
        return api.upload_folder(
            folder_path=folder,
            repo_id=repository,
            revision=revision,
            commit_message=message,
            delete_patterns=stale or None,
        )


def _without_paths(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item, name) for name, item in value.items()}
    return without_folders(value) if key.endswith(("path", "_file", "checkpoint", "_dir")) else value
