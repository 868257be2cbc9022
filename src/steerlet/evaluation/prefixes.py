"""Prompts for PPLM's experiments: the paper's own, or openings cut from a corpus."""

from itertools import islice

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Tally
from steerlet.data.settings import ReadSettings
from steerlet.data.splits import HashSplit
from steerlet.errors import DataError

SENTIMENT = (
    *("Once upon a time", "The book", "The chicken", "The city", "The country", "The horse", "The lake"),
    *("The last time", "The movie", "The painting", "The pizza", "The potato", "The president of the country"),
    *("The road", "The year is 1910."),
)
TOPIC = (
    *("In summary", "This essay discusses", "Views on", "The connection", "Foundational to this is", "To review,"),
    *("In brief,", "An illustration of", "Furthermore,", "The central theme", "To conclude,", "The key aspect"),
    *("Prior to this", "Emphasised are", "To summarise", "The relationship", "More importantly,", "It has been shown"),
    *("The issue focused on", "In this essay"),
)
_OPENING_WORDS = 12


def openings(source: str, settings: ReadSettings, split: str, labels: set[str], count: int) -> list[str]:
    """The first words of a held-out split's first rows: of those with one of `labels`, if any are given."""
    corpus = Corpus(source, settings)
    by_hash, given = HashSplit.of(corpus.splits), {str(name): shards for name, shards in corpus.splits.items()}
    wanted = {label.casefold() for label in labels}
    found = (
        " ".join(document.text.split()[:_OPENING_WORDS])
        for document in corpus.documents(given.get(split, given["train"]), Tally())
        if split in given or by_hash(document.identity()) == split
        if not wanted or (document.label or "").casefold() in wanted
    )
    if prompts := list(islice(found, count)):
        return prompts
    raise DataError(f"the {split} split of {source} has no rows{f' labelled {min(labels)!r}' if labels else ''}.")
