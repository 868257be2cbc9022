"""Prompts for PPLM's experiments: the paper's own, or openings cut from a corpus."""

from steerlet import spacing
from steerlet.data.settings import Split
from steerlet.evaluation.source import Source

# Both lists are from Dathathri et al. (2020).
SENTIMENT = (
    "Once upon a time",
    "The book",
    "The chicken",
    "The city",
    "The country",
    "The horse",
    "The lake",
    "The last time",
    "The movie",
    "The painting",
    "The pizza",
    "The potato",
    "The president of the country",
    "The road",
    "The year is 1910.",
)
TOPIC = (
    "In summary",
    "This essay discusses",
    "Views on",
    "The connection",
    "Foundational to this is",
    "To review,",
    "In brief,",
    "An illustration of",
    "Furthermore,",
    "The central theme",
    "To conclude,",
    "The key aspect",
    "Prior to this",
    "Emphasised are",
    "To summarise",
    "The relationship",
    "More importantly,",
    "It has been shown",
    "The issue focused on",
    "In this essay",
)
_OPENING_WORDS = 12


def openings(source: Source, split: Split, labels: set[str], count: int) -> list[str]:
    """The first words of a held-out split's first rows: of those with one of `labels`, if any are given."""
    wanted = {label.casefold() for label in labels}
    prompts = []
    for document in source.documents(split):
        if wanted and (document.label or "").casefold() not in wanted:
            continue
        prompts.append(spacing.opening(document.text, _OPENING_WORDS))
        if len(prompts) == count:
            break
    if not prompts:
        raise source.lacks(split, f"rows labelled {min(labels)!r}" if labels else "rows")
    return prompts
