"""What `generate` gives."""

from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sample:
    """One output.

    Attributes:
        prompt: The text that was given.
        text: The continuation, or what fills the prompt's blank.
        token_ids: Its tokens, without the EOS that may have ended it.
        scores: A score from each guide that scored it. Higher is better, but for coherence: an energy's is −E, and an
            attribute's is a log-likelihood.
        ended: Whether the LM or a stop string ended the text before the length limit did.
        ruled_out: Whether guides ruled out this text and every other candidate for it.
        after_thoughts: What follows the thoughts that a reasoning model began the text with. None if it has none.
        seed: The one that was drawn, where the call's was None.
    """

    prompt: str
    text: str
    token_ids: list[int]
    scores: dict[str, float]
    ended: bool
    _: KW_ONLY
    ruled_out: bool = False
    after_thoughts: str | None = None
    seed: int | None = field(default=None, compare=False)  # The same seed, given, writes an equal sample.

    @property
    def answer(self) -> str:
        """The text, without a reasoning model's thoughts."""
        if self.after_thoughts is None:
            return self.text
        return self.after_thoughts

    def as_row(self) -> dict[str, Any]:
        """The sample as `--json` prints it, with `ruled_out`, `answer` and `seed` only where they apply."""
        row = asdict(self)
        del row["ruled_out"], row["after_thoughts"], row["seed"]
        if self.ruled_out:
            row["ruled_out"] = True
        if self.after_thoughts is not None:
            row["answer"] = self.after_thoughts
        if self.seed is not None:
            row["seed"] = self.seed
        return row
