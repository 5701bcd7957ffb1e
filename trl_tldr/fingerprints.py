"""Naming local files by their content, so that they can move but not change unnoticed."""

import hashlib
from functools import cache
from pathlib import Path

SAMPLED_BYTES = 1 << 16


def model_identity(source: str) -> str:
    """A Hub id as it is. Weights are large and training moves nearly all of them, so a sample of their bytes serves."""
    folder = Path(source).expanduser()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"), *folder.glob("config.json")])
    return content_name(files, whole=False) if files else source


def content_name(files: list[Path], whole: bool) -> str:
    digests = (_digest(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns, whole) for path in files)
    return f"files with content {hashlib.sha256(b''.join(digests)).hexdigest()[:12]}"


@cache
def _digest(path: Path, size: int, modified: int, whole: bool) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, SAMPLED_BYTES if whole else max(SAMPLED_BYTES, size // 256)):
            file.seek(start)
            digest.update(file.read(SAMPLED_BYTES))
    return digest.digest()
