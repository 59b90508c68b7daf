"""XML files from untrusted sources."""

from __future__ import annotations

import math
from pathlib import Path

from lxml import etree

from mucosa.errors import InputError
from mucosa.utils import limits

type Element = etree._Element


def read_xml(path: Path) -> Element:
    limits.check_file_size(path, limits.MAX_XML_BYTES)
    return parse_xml(path.read_bytes(), path)


def parse_xml(content: bytes, path: Path) -> Element:
    """Return the root element. No entity is resolved and no DTD is loaded; libxml2 limits the depth to 256."""
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    # Each tag and attribute takes over 100 bytes when parsed, so the size alone does not bound the memory.
    if content.count(b"<") + content.count(b"=") > limits.MAX_XML_NODES:
        raise InputError(f"{path} has more than {limits.MAX_XML_NODES:,} tags and attributes.\nSplit it into parts.")
    try:
        root = etree.fromstring(content, parser)
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path} cannot be read as XML ({error.msg}).\nRestore it, or export it again.") from error
    if next(root.iter(etree.Entity), None) is not None:
        raise InputError(f"{path} uses XML entities, which are not resolved.\nExport it again without them.")
    return root


def parse_number(text: str | None, name: str) -> float:
    """Parse the finite number in the element or attribute `name`, or raise a ValueError."""
    try:
        value = float(text or "")
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{name} is {text!r}, not a number")
    return value
