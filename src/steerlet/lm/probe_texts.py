"""Texts on which a model's statistics are taken, and on which a lower precision is judged. Both are model-written."""

from steerlet.tokenization.tokens import Ids, Tokens

FITTING_TEXT = (
    'The council met on Tuesday, and voted 7-2 to repair the old bridge. "We can\'t wait any longer," said the mayor, '
    "who has led the town since 2014.\n\nWater boils at a lower temperature in the mountains (about 90 degrees at "
    "3,000 metres), so rice takes longer to cook. Why does it matter? I loved the first half of the film, but my "
    "brother fell asleep. To install the program, open a terminal and type: make install"
)
JUDGING_TEXT = (
    "After three dry summers, farmers in the valley have begun to plant sorghum instead of maize. Prices rose by 12% "
    "last year, according to a report that was published in March. She opened the door, looked at the empty room, and "
    'asked, "Where is everyone?" Nobody answered. The team scored twice in the second half, and will play again on '
    "Saturday."
)


def probe(text: str, tokens: Tokens, limit: int | None) -> Ids:
    """The ids of one of these texts after a BOS, cut to the `limit` of a model's context."""
    (ids,) = tokens.encode([text])
    return tokens.after_bos(ids)[:limit]
