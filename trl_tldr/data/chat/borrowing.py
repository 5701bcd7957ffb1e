"""Giving a tokenizer another chat template."""

from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path
from typing import Any

from trl_tldr.errors import UserError

FROM_TRL = "trl:"


def borrow_template(tokenizer: Any, source: str | None) -> None:
    """From a .jinja file, from TRL as in `trl:qwen2_5`, or from another model with the control tokens that it uses."""
    if source is None or vars(tokenizer).get("_borrowed_from") == source:
        return
    from transformers import AutoTokenizer

    try:
        if source.startswith(FROM_TRL):
            tokenizer.chat_template = _trls_file(source.removeprefix(FROM_TRL)).read_text(encoding="utf-8")
        elif source.lower().endswith((".jinja", ".j2")):
            tokenizer.chat_template = Path(expanduser(source)).read_text(encoding="utf-8-sig")
        else:
            _adopt(tokenizer, AutoTokenizer.from_pretrained(expanduser(source), trust_remote_code=False))
    except (OSError, ValueError) as error:
        raise UserError(f"`data.chat_template` cannot be read from '{source}': {str(error).splitlines()[0]}") from error
    tokenizer._borrowed_from = source


def _trls_file(name: str) -> Path:
    spec: Any = find_spec("trl")
    files = {file.stem: file for file in Path(spec.origin).with_name("chat_templates").glob("*.jinja")}
    if name not in files:
        known = sorted(one for one in files if not one.endswith("_training"))
        raise ValueError(f"TRL has no such template. It has {', '.join(known)}.")
    return files[name]


def _adopt(tokenizer: Any, lender: Any) -> None:
    if lender.chat_template is None:
        raise ValueError("it has no chat template.")
    tokenizer.chat_template = template = lender.get_chat_template()
    tokenizer.response_template = lender.response_template
    tokenizer.add_tokens(
        [t for t in lender.added_tokens_decoder.values() if t.content.strip() and t.content in template]
    )
