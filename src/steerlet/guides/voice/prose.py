"""What of a document is someone's prose.

Any text may be Markdown, so all are read as that. Where CommonMark would drop what in a plain text is prose, it is not
followed: an indented paragraph is no code, and a fence that never closes does not take the rest of the text with it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.common.html_blocks import block_names
from markdown_it.rules_block import StateBlock, paragraph, reference
from markdown_it.token import Token

from steerlet.data.documents import SkipCounter

#: Part of the key of cached examples. Raise it when the same text would give other prose.
PROSE_VERSION = 2
#: What the counts of things left out are called
_CODE = "blocks of code or front matter left out"
_COMMENTS = "comments left out"
_EMBEDS = "images or embeds left out"

# Front matter lies between two such rows of marks, as YAML or TOML.
_OPENING_BLOCK = re.compile(r"(?:---|\+\+\+) *\n(.*?\n)??(?:---|\.\.\.|\+\+\+) *(?:\n|\Z)", re.DOTALL)
# A key has one word, or else all of its words in one case: "She said:" opens a sentence.
_KEY = re.compile(r"""(?:[\w.-]+|"[^"]*"|[a-z][a-z\d _-]*|[A-Z]\w*(?: [A-Z]\w*)+) ?[:=](?:\s|$)""")
_FENCE_MARK = re.compile(r"(?:```|~~~)\S*")
# What follows a link's name must look like a path or an address.
_LINK_TARGET = re.compile(r"\]:\s*\S*(?:[/#]|\.\w)")

_INLINE_TAGS = "a|abbr|b|big|br|cite|code|del|em|font|i|img|ins|kbd|mark|pre|q|s|small|span|strong|sub|sup|u"
# What note-taking programs add to Markdown, and HTML. No branch scans past a second opening mark, so that many marks
# which never close cost no more than one.
_EXTENSIONS = re.compile(
    rf"""
      (?P<code_span> `[^`\n]+` )
    | (?P<comment> (?<!\d)%%.*?%% | <!--(?:(?!<!--).)*?--> )
    | (?P<code> <(?P<element>script|style)\b(?:(?!<(?P=element)).)*?</(?P=element)> | ^\$\$\n.*?^\$\$$ )
    | (?P<embed> !\[\[[^\[\]\n]+\]\] )
    | \[\[ (?:[^\[\]|\n]*\|)? (?P<link>[^\[\]\#\n]*) (?:\#[^\[\]\n]*)? \]\]
    | (?<!\w)== (?P<highlight>[^=\s](?:[^=\n]*[^=\s])?) ==
    | (?P<gap> <br\ ?/?> | </(?:{"|".join(block_names)})> )
    | </?(?:{_INLINE_TAGS}|{"|".join(block_names)}) (?:\s[^<>=]*=[^<>]*|\ ?/)?>
    | \[\^[^\[\]\s]+\]:?        # A footnote's mark
    | (?<=>\ )\[![\w-]+\][+-]?  # A callout's kind
    | (?<=[-*+]\ )\[[ x]\]\     # A task's box
    | \ \^[a-z\d]{{6}}$         # A block's id
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE | re.IGNORECASE,
)


class Prose(NamedTuple):
    """A document's prose, and how many things of each kind were left out of it."""

    text: str
    left_out: SkipCounter


def _line(state: StateBlock, number: int) -> str:
    """The parser's line of that number, without the space around it."""
    return state.src[state.bMarks[number] : state.eMarks[number]].strip()


def _scene_break(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A parser's rule: a row of tildes with a blank line after it parts two scenes, and opens no fence."""
    line = _line(state, start)
    is_row_of_tildes = line.startswith("~~~") and not line.strip("~")
    if not (is_row_of_tildes and state.isEmpty(start + 1)):
        return False
    state.line = start + 1
    return True


def _link_definition(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A parser's rule: "[Narrator]: Silence." defines no link."""
    if not _LINK_TARGET.search(_line(state, start)):
        return False
    return reference(state, start, end, silent)


def _deep_paragraph(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A parser's rule: stop nesting before the parser's limit, at which it would skip the rest of the text."""
    if state.level < state.md.options.maxNesting - 2:  # A list opens two levels at once.
        return False
    return paragraph(state, start, end, silent)


def _new_parser() -> MarkdownIt:
    """A parser of CommonMark with tables, the three rules above, and no indented code."""
    parser = MarkdownIt("commonmark", {"html": False})
    parser.enable(["table", "strikethrough"])
    parser.disable("code")
    parser.block.ruler.before("fence", "scene_break", _scene_break)
    parser.block.ruler.before("blockquote", "deep_paragraph", _deep_paragraph)
    parser.block.ruler.at("reference", _link_definition)
    return parser


# Code goes first, as a comment's mark means nothing within it. Comments go next, as they may span paragraphs.
_FINDS_CODE = _new_parser().disable("inline")
_FINDS_PROSE = _new_parser().disable("fence")


def _holds_keys(lines: list[str]) -> bool:
    """Whether the lines have keys with values, and nothing else but what is nested, listed or commented."""
    outermost = [line for line in lines if line and line[0] not in " \t#-[]"]
    return bool(outermost) and all(_KEY.match(line) for line in outermost)


def _without_front_matter(text: str, left_out: SkipCounter) -> str:
    """The text after its front matter. A text may open with a horizontal rule too, so the block must hold keys."""
    block = _OPENING_BLOCK.match(text)
    if not block:
        return text
    content = block[1]
    if content and not _holds_keys(content.splitlines()):
        return text
    left_out[_CODE] += 1
    return text[block.end() :]


def _code_end(fence: Token, lines: list[str], start: int, end: int) -> int:
    """The line after the code of a fence, to which the parser gave the lines from `start` up to `end`.

    Where a fence never closes, it holds code up to the next blank line if it names its language. A bare one is then a
    stray mark.
    """
    is_closed = fence.content.count("\n") == end - start - 2  # All of its lines are content, but for the two marks.
    if is_closed:
        return end
    if not fence.info.strip():
        return start + 1
    for number in range(start, end):
        if not lines[number].strip():
            return number
    return end


def _without_code(text: str, left_out: SkipCounter) -> str:
    """The text with blank lines in place of its fenced code."""
    if not _FENCE_MARK.search(text):
        return text
    lines = text.split("\n")
    for token in _FINDS_CODE.parse(text + "\n"):
        if token.type != "fence" or not token.map:
            continue
        start, end = token.map
        code_end = _code_end(token, lines, start, end)
        lines[start:code_end] = [""] * (code_end - start)
        lines[code_end:end] = [_FENCE_MARK.sub("", line) for line in lines[code_end:end]]
        left_out[_CODE] += 1
    return "\n".join(lines)


def _without_extensions(text: str, left_out: SkipCounter) -> str:
    """The text with each match of `_EXTENSIONS` replaced by what a reader of the note sees in its place."""

    def shown(match: re.Match[str]) -> str:
        for group, kind in (("comment", _COMMENTS), ("code", _CODE), ("embed", _EMBEDS)):
            if match[group]:
                left_out[kind] += 1
        if match["gap"]:
            return "\n"
        for group in ("code_span", "link", "highlight"):
            if match[group]:
                return match[group]
        return ""

    return _EXTENSIONS.sub(shown, text)


def _words(inline: Token, left_out: SkipCounter) -> str:
    """A block's text, without the marks of its emphasis and links."""
    pieces = []
    for token in inline.children or []:
        if token.type in ("softbreak", "hardbreak"):
            pieces.append("\n")
        elif token.type == "image":
            left_out[_EMBEDS] += 1
        else:
            pieces.append(token.content)
    return "".join(pieces).strip()


def _blocks(text: str, left_out: SkipCounter) -> Iterator[str]:
    """Each paragraph, heading or cell, after the line ends that part it from the one before."""
    bullets = ""
    previous_end = None
    for token in _FINDS_PROSE.parse(text):
        if token.type == "list_item_open":
            # Bullets and numbers stay: a line of dialogue opens with a dash too, and a sentence with "1984."
            bullets += f"{token.info}{token.markup} "
        elif token.type == "inline" and token.map:
            words = _words(token, left_out)
            start, end = token.map
            if words:
                gap = "\n" if start == previous_end else "\n\n"
                yield gap + bullets + words
                previous_end = end
            bullets = ""


def prose_of(text: str) -> Prose:
    """The text as a reader sees it, without front matter, code, comments, images or markup."""
    left_out = SkipCounter()
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    text = _without_front_matter(text, left_out)
    text = _without_code(text, left_out)
    text = _without_extensions(text, left_out)
    text = "".join(_blocks(text, left_out))
    return Prose(text.strip(), left_out)
