"""Story skeletons: given sentences stay as they are, and steered text fills the gaps between them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steerlet.errors import UserError
from steerlet.generation.generate import Writer
from steerlet.generation.options import Options

_THROUGH_LAST_SENTENCE = re.compile(r".*[.!?][\"'”’)]*(?=\s|$)", re.DOTALL)


@dataclass(frozen=True)
class Story:
    """`text` is the whole story, and `gaps` what was written between the given sentences."""

    text: str
    sentences: list[str]
    gaps: list[str]


def _whole_sentences(text: str) -> str:
    found = _THROUGH_LAST_SENTENCE.match(text)
    return " ".join((found[0] if found else f"{text.rstrip()}…" if text.strip() else "").split())


def fill(sentences: Sequence[str], **arguments: Any) -> list[Story]:
    """Write `samples` stories. Each gap continues the story so far, and is cut back to its last whole sentence.

    The arguments are those of `stream`. The LM does not see the sentence that follows a gap.
    """
    fixed = [sentence.strip() for sentence in sentences if sentence.strip()]
    if len(fixed) < 2:
        raise UserError("a skeleton needs at least two sentences, one on each line.")
    if arguments.get("plan"):
        raise UserError("a skeleton takes no plan. To fill a gap with a decoder, use --infill.")
    count = Options(samples=arguments.pop("samples", 1)).samples
    writer = Writer(**arguments)
    length = sum(map(len, writer.guides.lm.tokens.encode(fixed))) + len(writer.guides.lm.tokens.start)
    gap_tokens = writer.resampler.new_tokens * (len(fixed) - 1)
    writer.guides.lm.check_room(length, gap_tokens, "the skeleton", "Shorten it, or lower max_new_tokens.")
    stories, gaps = [fixed[0]] * count, [list[str]() for _ in range(count)]
    for number, sentence in enumerate(fixed[1:]):
        for row, sample in enumerate(list(writer.write(stories, first_row=number * count))):
            gaps[row].append(_whole_sentences(sample.text))
            stories[row] = " ".join(filter(None, [stories[row], gaps[row][-1], sentence]))
    return [Story(text, fixed, written) for text, written in zip(stories, gaps, strict=True)]
