"""Story skeletons: given sentences stay as they are, and steered text fills the gaps between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from steerlet import spacing
from steerlet.errors import UserError
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import check_length


@dataclass(frozen=True)
class Story:
    """`text` is the whole story, and `gaps` what was written between the given sentences."""

    text: str
    sentences: list[str]
    gaps: list[str]


def _whole_sentences(text: str) -> str:
    whole = spacing.whole_sentences(text) or (f"{text.rstrip()}…" if text.strip() else "")
    return spacing.joined(whole.split())


def given_sentences(sentences: Sequence[str]) -> list[str]:
    fixed = [sentence.strip() for sentence in sentences if sentence.strip()]
    if len(fixed) < 2:
        raise UserError("a skeleton needs at least two sentences, one on each line.")
    return fixed


def write_stories(generator: Generator, fixed: list[str], count: int) -> list[Story]:
    """The generator writes one sample for each prompt."""
    lm = generator.lm
    check_length(lm.tokens, " ".join(fixed), "the skeleton")
    length = sum(map(len, lm.tokens.encode(fixed))) + len(lm.tokens.start)
    gap_tokens = generator.resampler.new_tokens * (len(fixed) - 1)
    lm.check_room(length, gap_tokens, "the skeleton", "Shorten it, or lower max_new_tokens.")
    stories, gaps = [fixed[0]] * count, [list[str]() for _ in range(count)]
    for number, sentence in enumerate(fixed[1:]):
        for row, sample in enumerate(list(generator.generate(stories, first_row=number * count))):
            gaps[row].append(_whole_sentences(sample.text))
            stories[row] = spacing.joined([stories[row], gaps[row][-1], sentence])
    return [Story(text, fixed, written) for text, written in zip(stories, gaps, strict=True)]
