"""Random keys for documents that a corpus holds more than once."""

from collections import Counter

from steerlet.keys import integer


class DuplicateKeys:
    """Gives each copy of a document a key of its own, so that the LM's samples for the copies differ.

    With one key, the copies would share their negatives or rollouts, which could then be learned by heart.
    """

    def __init__(self) -> None:
        self._copies_seen = Counter[int]()

    def next_key(self, identity: int) -> int:
        """The key of a document's next copy. That of the first is its identity."""
        earlier_copies = self._copies_seen[identity]
        self._copies_seen[identity] += 1
        if earlier_copies == 0:
            return identity
        return integer(identity, "copy", earlier_copies)
