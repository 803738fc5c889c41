"""XML parsing that rejects entities and reports source line numbers in errors."""

import math
from contextlib import suppress
from pathlib import Path

from lxml import etree

from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import get_file_size_error

Element = etree._Element
MAX_FILE_BYTES = 200_000_000
MAX_PROLOG_BYTES = 1_000_000
XML_ENTITIES_MESSAGE = "declares XML entities, which are not allowed"


def peek_xml(path: Path) -> tuple[str, bool]:
    """Return the root tag of `path` and whether it declares entities, reading only a prefix.

    The tag is empty if the file does not begin as XML.
    """
    parser = etree.XMLPullParser(("start",), resolve_entities=False, no_network=True, recover=True)
    head = b""
    with path.open("rb") as file, suppress(etree.XMLSyntaxError, UnicodeError):
        while len(head) < MAX_PROLOG_BYTES:
            head += (chunk := file.read(4096))
            if chunk:
                parser.feed(chunk)
            else:
                parser.close()
            for _, root in parser.read_events():
                dtd = root.getroottree().docinfo.internalDTD
                return str(root.tag).rpartition("}")[2], dtd is not None and bool(dtd.entities())
            if not chunk:
                break
    # Exponential entity expansion in a root attribute can abort parsing before the start event.
    return "", b"<!ENTITY" in head.replace(b"\0", b"")


def read_xml(path: Path) -> Element:
    """Parse `path` and return the root element, with comments and namespaces removed."""
    if reason := get_file_size_error(path, MAX_FILE_BYTES):
        raise InputError(f"{path}: {reason}")
    if peek_xml(path)[1]:
        raise InputError(f"{path}: {XML_ENTITIES_MESSAGE}")
    parser = etree.XMLParser(
        resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        with path.open("rb") as file:
            name = str(path).encode(errors="replace").decode()
            tree = etree.parse(file, parser, base_url=name)
    except etree.XMLSyntaxError as error:
        if "Excessive depth" in error.msg:
            raise InputError(f"{path}: has XML elements nested too deeply") from None
        raise InputError(f"{path}: is truncated or malformed XML: {error.msg}") from None
    if (dtd := tree.docinfo.internalDTD) is not None and dtd.entities():
        raise InputError(f"{path}: {XML_ENTITIES_MESSAGE}")
    if (entity := next(tree.iter(etree.Entity), None)) is not None:
        raise InputError(f"{path}: uses XML entities, such as {entity.text}, which are not allowed")
    for element in tree.iter("{*}*"):
        element.tag = str(element.tag).rpartition("}")[2]
    return tree.getroot()


def build_element_error(element: Element, reason: str) -> InputError:
    return InputError(f"{element.base}, line {element.sourceline}: <{element.tag!s}> {reason}")


def get_required_child(element: Element, tag: str) -> Element:
    """Return the first `tag` child of `element`; raise `InputError` if there is none."""
    if (child := element.find(tag)) is None:
        raise build_element_error(element, f"requires a <{tag}>")
    return child


def parse_number(
    element: Element, attribute: str | None = None, default: float | None = None
) -> float:
    """Parse `attribute`, or the text of `element` if it is None, as a finite number."""
    text = element.text if attribute is None else element.get(attribute)
    if text is None and default is not None:
        return default
    try:
        if math.isfinite(value := float(text or "")):
            return value
    except ValueError:
        pass
    description = f"`{attribute}`" if attribute else "its text"
    detail = f", got {text[:40]!r}" if text else ""
    raise build_element_error(element, f"requires a number as {description}{detail}")
