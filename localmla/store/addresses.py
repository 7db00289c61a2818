"""The hub's addresses, as people paste them."""

import re
from urllib.parse import parse_qs, unquote

from localmla.store.gguf_tags import SUFFIX, is_tag

_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^/?#]+/[^/?#]+)([^?#]*)\??([^#]*)#?.*",
    re.IGNORECASE,
)
_PAGE = re.compile(r"/(?:(?:tree|blob|resolve)/main(?:/|$))?(.*?)/?")
_OTHER_REVISION = re.compile(r"(tree|blob|resolve)/")


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text))


def without_address(text: str) -> str:
    """As `org/name`, `org/name:TYPE` or `org/name/FILE.gguf`. Any other text stays as it is."""
    if not (match := _ADDRESS.fullmatch(text)):
        return text
    repository, page, query = match.groups()
    inside = unquote(found[1]) if (found := _PAGE.fullmatch(page)) else ""
    inside = parse_qs(query).get("show_file_info", [inside])[0]
    if not inside:
        return repository
    if inside.lower().endswith(SUFFIX) and not _OTHER_REVISION.match(inside):
        return f"{repository}/{inside}"
    return f"{repository}:{inside}" if is_tag(inside) and "/" not in inside else text
