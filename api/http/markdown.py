"""Parses a reply's Markdown into a tree that the playground renders. No HTML is sent.

Models write code, paths and arithmetic outside of backticks. So this dialect is narrower than
CommonMark: whatever may not be meant as markup stays text.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.tree import SyntaxTreeNode

Tree = str | dict[str, Any]  # text, or an element with its `tag` and `children`

# Each matches a run of stars with the character on either side. Scripts that put no space between
# words are not ASCII, so emphasis may touch their letters.
_OPENER = re.compile(r"""([\s(\["'~-]|[^\x00-\x7f])\*+(?!\1)[^\s.,;:/=)\]*]""")
_CLOSER = re.compile(r"""[^\s(\[/\\*]\*+([\s.,;:!?)\]"'~/-]|[^\x00-\x7f])""")
_STARS = re.compile(r"\*+")


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Read stars as emphasis only around words, unlike `2*3*4`, and underscores never."""
    stars = _STARS.match(state.src, state.pos)
    if not stars or not emphasis.tokenize(state, silent):
        return False
    before = state.src[stars.start() - 1] if stars.start() else " "
    after = state.src[stars.end() : stars.end() + 1] or " "
    for delimiter in state.delimiters[-len(stars[0]) :]:
        delimiter.open = bool(_OPENER.fullmatch(before + stars[0] + after))
        delimiter.close = bool(_CLOSER.fullmatch(before + stars[0] + after))
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False})
        self.enable(["table", "strikethrough"])
        # These drop backslashes, `&amp;`, indentation, `[1]: address` and a line of `=`.
        self.disable(["escape", "entity", "newline", "reference", "lheading"])
        self.inline.ruler.at("emphasis", _emphasis)

    def validateLink(self, url: str) -> bool:
        return bool(re.match("https?://|mailto:", url, re.IGNORECASE))

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


_PARSER = _Parser()


def trees_of(text: str) -> list[Tree]:
    lines = re.split(r"\r\n?|\n", text)
    trees: list[Tree] = []
    for block in SyntaxTreeNode(_PARSER.parse(text)).children:
        source = "\n".join(lines[slice(*block.map or ())])
        parsed = list(_trees(block))
        # The parser drops a row's extra cells, a link's title and whatever is nested too deeply.
        is_whole = Counter(filter(str.isalnum, source)) <= Counter("".join(_texts(parsed)))
        trees += parsed if is_whole else [{"tag": "p", "children": [source]}]
    return trees


def _texts(trees: list[Tree]) -> Iterator[str]:
    for tree in trees:
        if isinstance(tree, str):
            yield tree
        else:
            yield from (str(tree.get(name, "")) for name in ("href", "language", "value"))
            yield from _texts(tree["children"])


def _trees(node: SyntaxTreeNode) -> Iterator[Tree]:
    children = [tree for child in node.children for tree in _trees(child)]
    match node.type:
        case "inline":
            yield from children
        case "paragraph" if node.hidden:  # in a tight list
            yield from children
        case "text":
            yield node.content
        case "em" if re.search("[=+]", "".join(_texts(children))):  # such as `a *b + c* d`
            yield from ["*", *children, "*"]
        case "code_inline":
            yield {"tag": "code", "children": [node.content]}
        case "fence" | "code_block":
            code = node.content.removesuffix("\n")
            yield {"tag": "pre", "language": node.info.strip(), "children": [code]}
        case "link" | "image":  # an image is only linked, so that nothing is fetched
            if address := str(node.attrs.get("href") or node.attrs.get("src") or ""):
                yield {"tag": "a", "href": address, "children": children or [address]}
            else:  # such as `handlers[0]()`
                yield from ["![" if node.type == "image" else "[", *children, "]()"]
        case "list_item" if node.info:  # a browser would count up from the first item's number
            yield {"tag": "li", "value": int(node.info), "children": children}
        case _:
            yield {"tag": node.tag, "children": children}
