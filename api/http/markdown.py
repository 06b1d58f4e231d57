"""Parses a reply's Markdown into a tree that the playground renders. No HTML is sent."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

Tree = str | dict[str, Any]  # text, or an element with its `tag` and `children`

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])


def trees_of(text: str) -> list[Tree]:
    return list(_trees(SyntaxTreeNode(_PARSER.parse(text))))


def _trees(node: SyntaxTreeNode) -> Iterator[Tree]:
    children = [tree for child in node.children for tree in _trees(child)]
    match node.type:
        case "root" | "inline":
            yield from children
        case "paragraph" if node.hidden:  # in a tight list
            yield from children
        case "text" | "text_special":
            yield node.content
        case "softbreak" | "hardbreak":  # models break lines on purpose
            yield {"tag": "br", "children": []}
        case "code_inline":
            yield {"tag": "code", "children": [node.content]}
        case "fence" | "code_block":
            code = node.content.removesuffix("\n")
            yield {"tag": "pre", "language": node.info.strip(), "children": [code]}
        case "link" | "image":  # an image is only linked, so that nothing is fetched
            address = str(node.attrs.get("href") or node.attrs.get("src") or "")
            if re.match("https?://|mailto:", address, re.IGNORECASE):
                yield {"tag": "a", "href": address, "children": children or [address]}
            else:
                yield from children
                yield f" ({address})"
        case _:
            start = {"start": node.attrs["start"]} if "start" in node.attrs else {}
            yield {"tag": node.tag, "children": children, **start}
