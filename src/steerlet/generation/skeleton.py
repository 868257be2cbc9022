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
    """The text's finished sentences, on one line. With none, it trails off."""
    whole = spacing.whole_sentences(text)
    if not whole and text.strip():
        whole = f"{text.rstrip()}…"
    return spacing.joined(whole.split())


def given_sentences(sentences: Sequence[str]) -> list[str]:
    """A skeleton's sentences, without blank lines."""
    fixed = [sentence.strip() for sentence in sentences if sentence.strip()]
    if len(fixed) < 2:
        raise UserError("a skeleton needs at least two sentences, one on each line.")
    return fixed


def write_stories(generator: Generator, fixed: list[str], count: int) -> list[Story]:
    """`count` stories through the `fixed` sentences. The generator must write one sample for each prompt."""
    lm = generator.lm
    check_length(lm.tokens, " ".join(fixed), "the skeleton")
    length = sum(map(len, lm.tokens.encode(fixed))) + len(lm.tokens.start)
    gap_tokens = generator.resampler.new_tokens * (len(fixed) - 1)
    lm.check_room(length, gap_tokens, "the skeleton", "Shorten it, or lower max_new_tokens.")
    stories = [fixed[0]] * count
    gaps: list[list[str]] = [[] for _ in range(count)]
    for number, next_sentence in enumerate(fixed[1:]):
        samples = list(generator.generate(stories, first_row=number * count))  # Each gap gets keys of its own.
        for row, sample in enumerate(samples):
            gap = _whole_sentences(sample.text)
            gaps[row].append(gap)
            stories[row] = spacing.joined([stories[row], gap, next_sentence])
    return [Story(text, fixed, written) for text, written in zip(stories, gaps, strict=True)]
