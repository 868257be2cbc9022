"""What of a note is its writer's prose. The notes are model-written."""

import pytest
import tiny
from test_reader import INPUTS

from steerlet.guides.voice.prose import prose_of


def text_of(note):
    return prose_of(note)[0]


def test_a_longer_fence_does_not_swallow_the_paragraphs_after_it():
    note = (INPUTS / "writing/four_backticks.md").read_text()
    assert text_of(note) == "MY PROSE ONE\n\nMY PROSE TWO\n\nEnd"


def test_an_opening_rule_is_no_front_matter():
    note = (INPUTS / "writing/opening_rule.md").read_text()
    assert text_of(note) == "She left at dawn, and never wrote.\n\nYears passed.\n\nPart two."


@pytest.mark.parametrize(
    "note",
    [
        "---\ntitle: A: B\ndate created: 2020\ntags:\n- x\n  - y\n\n# why\n---\nOne.\n\nTwo.",
        "\ufeff--- \r\nTitle: A\r\n...\r\nOne.\r\n\r\nTwo.",
        "+++\ntitle = 'A'\n[extra]\n+++\nOne.\n\nTwo.",
        "One.\n~~~\ncode\n~~~\nTwo.",
        "One.\n\n  ~~~ python\n  a\n\n  ```\n  ~~~~\n\nTwo.",
        "One.\n\n> ```\n> code\n> ```\n\nTwo.",
        "```\n%%time\n<!--\n```\nOne.\n```\n%%time -->\n```\nTwo.",
        "One.\n\n```python\nnever closed\n\nTwo.",
        "One.\n```\nTwo.",
        "~~~\n\nOne.\n\n~~~\n\nTwo.",
        "One.\n\n* * *\n\nTwo.",
        "[[A note|One]].\n\n[[Two#Heading]].",
        "One.\n\n![[photo.png|300]]\n\n![A photo](photo.png)\n\nTwo.",
        "One. %%check this%%\n\n%%\nA draft.\n\nMore of it.\n%%\n\nTwo.",
        "One<!-- check this -->.\n<!--\nA draft.\n\nMore of it.\n-->\nTwo.",
        "<style>\np { margin: 0 }\n</style>\n<div class='a'>\n<b>One</b>.\n</div>\n\n<p>Two&#46;</p>",
        "# One. #\n\n> [!note]\n> **Two**.",
        '[One](https://example.org/a_(b) "title").\n\n[_Two_][2].[^1]\n\n[2]: https://example.org',
        "==One==. ^a1b2c3\n\n$$\nx^2\n$$\n\n~~Two~~.",
        "| One. |\n|---|\n\nTwo.",
    ],
    ids=repr,
)
def test_only_the_prose_is_left(note):
    assert text_of(note) == "One.\n\nTwo."


@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(tiny.documents(5)),
        "A line,\nand the next.",
        "- Who is there?\n- Nobody.\n\n1984. A bad year.",
        "[Narrator]: Silence.",
        "He said <whispering> that a <b and c> d, and 2 * 3 * 4 is snake_case_here.",
        "It rose 10%% and fell 5%%.",
        "A comment opens with <!-- and this one never ends.\n\nNor does %% this.",
    ],
    ids=range(7),
)
def test_prose_that_looks_like_markup_stays(text):
    assert text_of(text) == text


@pytest.mark.parametrize(
    ("note", "prose"),
    [
        ("    One, indented.\n\n\tTwo, too.", "One, indented.\n\nTwo, too."),
        ("---\nShe said: go.\n---\nTwo.", "She said: go.\n\nTwo."),
        ("Type `%%time` or `%%bash`.", "Type %%time or %%bash."),
        ("- One\n  ```\n  code\n  ```\n- ```\n  code\n  ```\n- [x] Two", "- One\n\n- Two"),
    ],
)
def test_prose_beside_markup_stays(note, prose):
    assert text_of(note) == prose


def test_no_depth_of_nesting_loses_text():
    note = "".join(f"{'  ' * depth}- item{depth}\n" for depth in range(40)) + "\nThe end."
    assert text_of(note).split() == note.split()


def test_fences_that_never_close_lose_no_paragraph():
    assert text_of("```python\n\nProse.\n\n" * 3000).split() == ["Prose."] * 3000


def test_what_is_left_out_is_counted():
    note = "---\na: b\n---\nOne %%a%% <!-- b --> ![[c]] ![d](e.png)\n```\ncode\n```"
    counts = {"blocks of code or front matter left out": 2, "comments left out": 2, "images or embeds left out": 2}
    assert prose_of(note) == ("One", counts)
