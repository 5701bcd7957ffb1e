"""Naming local files by their content, so that they can move but not change unnoticed."""

import hashlib
import json
import time
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import xxhash

SAMPLED_BYTES = 1 << 16
BLOCK_BYTES = 1 << 22
SETTLED_SECONDS = 2  # a file that changes twice within one tick of its file system's clock keeps its times

ADAPTER_CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*", "generation_config.json"),  # the last has the stop tokens
)
MODEL_FILES = (*WEIGHT_FILES, *TOKENIZER_FILES, "config.json", ADAPTER_CONFIG_FILE, "scoring.json", "quantization.json")

Fingerprint = dict[str, str]  # the checksum of each part of what is read, by the part's name


def checksum(path: Path) -> str:
    """Of every byte. A file is read again only if it may have changed."""
    status = path.stat()
    read = _checksum if time.time() - status.st_ctime > SETTLED_SECONDS else _checksum.__wrapped__
    return read(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _checksum(path: Path, *status: int) -> str:
    digest = xxhash.xxh3_64()  # faster than a disk, which SHA-256 is not
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def text_checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def fingerprint(source: str | Path, patterns: Iterable[str] = MODEL_FILES) -> Fingerprint:
    """Of a file, or of these files of a model's folder and of an adapter's base. Empty for a Hub id."""
    if (path := Path(source).expanduser()).is_file():
        return {"content": checksum(path)}
    found = {file.relative_to(path).as_posix(): checksum(file) for file in matching(path, patterns)}
    if (config := _adapter_config(path)) and (base := Path(str(config.get("base_model_name_or_path")))).is_dir():
        if ADAPTER_CONFIG_FILE in found:  # the base may move
            found[ADAPTER_CONFIG_FILE] = text_checksum(json.dumps(config | {"base_model_name_or_path": None}))
        if not _adapter_config(base):
            found |= {f"{name} of its base": own for name, own in fingerprint(base, patterns).items()}
    return found


def _adapter_config(folder: Path) -> dict[str, object]:
    try:
        return dict(json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):  # loading it will say what is wrong
        return {}


def model_identity(source: str) -> str:
    """A name for a model among a stage's settings: a Hub id as it is, and a folder by a sample of its weights."""
    folder = Path(source).expanduser()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"), *folder.glob("config.json")])
    return content_name(files, whole=False) if files else source


def content_name(files: list[Path], whole: bool) -> str:
    digests = (
        _digest(path.resolve(), status.st_size, (status.st_mtime_ns, status.st_ctime_ns), whole)
        for path, status in zip(files, map(Path.stat, files), strict=True)
    )
    return f"files with content {hashlib.sha256(b''.join(digests)).hexdigest()[:12]}"


@cache
def _digest(path: Path, size: int, times: tuple[int, int], whole: bool) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, SAMPLED_BYTES if whole else max(SAMPLED_BYTES, size // 256)):
            file.seek(start)
            digest.update(file.read(SAMPLED_BYTES))
    return digest.digest()
