"""A model's repository on the Hub, in which a push replaces the model and leaves everything else."""

import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.kinds import DRAFTS_FOLDER, RECIPE_FILE
from trl_tldr.publish.card_files import CARD_FILE, read_card, replacement_for
from trl_tldr.publish.uploads import WEIGHTS, is_model_file, model_files

logger = logging.getLogger(__name__)

RECEIPTS_FILE = ".pushed.json"  # for each repository, what the last push left there
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Repository:
    """One branch of it, as the destination of the model in `folder`.

    Args:
        is_named: Whether the user chose the name. A default name can be another run's too, whose model must stay.
    """

    api: HfApi
    id: str
    folder: Path
    revision: str | None = None
    is_named: bool = True

    def require_own(self) -> None:
        """Refuse a repository that nobody named if its weights came from somewhere else."""
        if self.is_named:
            return
        weights, receipt = _weights_among(self._files()), self._receipt()
        if not weights or _ids(weights) == receipt.get("weights"):
            return
        local = model_files(self.folder)
        if not all(name in local and _has_content(file, local[name]) for name, file in weights.items()):
            raise UserError(
                f"'{self.id}' holds a model that was not pushed from {self._home}. Choose another repository with "
                "`hub_model_id`, or with `--repo` in `trl_tldr push`. To replace that model, name this one there."
            )

    def is_up_to_date(self, content: str) -> bool:
        """Whether the last push had this `content`, and is still there."""
        receipt = self._receipt()
        if receipt.get("content") != content:
            return False
        files = self._files()
        return _ids(_weights_among(files)) == receipt["weights"] and files.keys() >= set(receipt["files"])

    def upload(self, draft: TemporaryDirectory[str], message: str | None, content: str | None = None) -> Any:
        """Commit the draft and remove it. `content` is any name for what it was made from."""
        with draft as place:
            new = {file.relative_to(place).as_posix(): file for file in sorted(Path(place).rglob("*"))}
            new = {name: file for name, file in new.items() if file.is_file()}
            self.require_own()
            if self.revision not in (None, "main") and not str(self.revision).startswith("refs/"):
                self.api.create_branch(self.id, branch=str(self.revision), exist_ok=True)
            earlier, pushed = self._files(), list(new)
            if CARD_FILE in earlier and CARD_FILE in new and not self._fit_card(new[CARD_FILE]):
                del new[CARD_FILE]
            stale = _stale(list(earlier), list(new))
            operations: list[Any] = [CommitOperationDelete(name, is_folder=False) for name in stale]
            operations += [CommitOperationAdd(name, file) for name, file in new.items()]
            commit = self.api.create_commit(
                self.id, operations, commit_message=message or "Upload the model", revision=self.revision
            )
        self._keep_receipt({"content": content, "files": pushed, "weights": _ids(_weights_among(self._files()))})
        if stale:
            logger.warning("Deleted from %s, as parts of the model that this replaces: %s.", self.id, ", ".join(stale))
        return commit

    def _fit_card(self, card: Path) -> bool:
        """Fit the draft's card to the repository's, or return False if that one must stay as it is."""
        published = self._published_card()
        if published == read_card(card):
            return True
        if (text := replacement_for(published, read_card(card))) is None:
            logger.warning(
                "The card of %s may hold its owner's work, so it stays. This model's is %s; to publish that, delete "
                "the one on the Hub and push again.",
                self.id,
                self.folder / CARD_FILE,
            )
            return False
        write_whole(card, text)
        return True

    def _published_card(self) -> str:
        """From the server that the push goes to, and past the download cache, which can hold an older one."""
        url = f"{self.api.endpoint}/{self.id}/resolve/{quote(self.revision or 'main', safe='')}/{CARD_FILE}"
        response = get_session().get(url, headers=build_hf_headers(token=self.api.token), follow_redirects=True)
        hf_raise_for_status(response)
        return response.text.replace("\r\n", "\n")

    def _files(self) -> dict[str, RepoFile]:
        try:
            entries = list(self.api.list_repo_tree(self.id, recursive=True, revision=self.revision))
        except RevisionNotFoundError:  # a branch that the first push will make
            return {}
        return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}

    @property
    def _home(self) -> Path:
        """A run keeps its stages' receipts, so that a stage can be deleted, trained again and pushed again."""
        above = self.folder.parent
        run = above.parent if above.name == DRAFTS_FOLDER else above
        return run if (run / RECIPE_FILE).is_file() else self.folder

    @property
    def _key(self) -> str:
        return f"{self.id}@{self.revision or 'main'}"

    def _receipts(self) -> dict[str, Any]:
        try:
            return json.loads((self._home / RECEIPTS_FILE).read_text(encoding="utf-8"))
        except (FileNotFoundError, ValueError):  # the weights themselves are then compared
            return {}

    def _receipt(self) -> dict[str, Any]:
        return self._receipts().get(self._key, {})

    def _keep_receipt(self, receipt: dict[str, Any]) -> None:
        write_whole(self._home / RECEIPTS_FILE, json.dumps(self._receipts() | {self._key: receipt}, indent=2) + "\n")


def open_repository(api: HfApi, name: str, private: bool | None) -> str:
    """Its full id. It is made if need be."""
    repository = api.create_repo(name, private=private, exist_ok=True).repo_id
    if private and not api.model_info(repository).private:
        raise UserError(f"'{repository}' exists and is public. Make it private on the Hub, or choose another name.")
    return repository


def _stale(earlier: list[str], new: list[str]) -> list[str]:
    """Files that would be loaded with the new ones: those of the model, and of a checkpoint that is being replaced."""
    checkpoints = tuple(name.removesuffix("trainer_state.json") for name in new if name.endswith("/trainer_state.json"))
    return [name for name in earlier if name not in new and (is_model_file(name) or name.startswith(checkpoints))]


def _weights_among(files: dict[str, RepoFile]) -> dict[str, RepoFile]:
    return {name: file for name, file in files.items() if WEIGHTS.fullmatch(name)}


def _ids(files: dict[str, RepoFile]) -> dict[str, str]:
    return {name: file.blob_id for name, file in files.items()}


def _has_content(published: RepoFile, local: Path) -> bool:
    """The Hub names a large file by its SHA-256, and a small one as git does."""
    if published.size != local.stat().st_size:
        return False
    digest = hashlib.sha256() if published.lfs else hashlib.sha1(f"blob {published.size}\0".encode())
    with local.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest() == (published.lfs.sha256 if published.lfs else published.blob_id)
