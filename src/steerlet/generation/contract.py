"""What a guide is: any object with one or more of the methods below. The loop asks only for those that it has.

| Point                       | In short                                  | In full                                 |
|-----------------------------|-------------------------------------------|-----------------------------------------|
| What the LM is given        |                                           | `feed(batch, start)`                    |
| Its residual stream         | `vectors(batch)`: a vector for each layer |                                         |
| The next-token distribution | `adjust(logits, tokens, hidden)`: logits  | `steer(batch, start)`                   |
| A weight on a text          | `score(prompt, texts)`: a number for each | `weigh(tokens, prompts, continuations)` |

`feed` and `steer` give a `DecodeState`, most often a `Wrapper` around `start(batch)`, whose `select` keeps a guide's
own state with its rows. From the LM outward, the order is `vectors`, `steer`, `feed`, `adjust`, and last `constrain`,
which is as `steer` but sees what all the others made of the logits. A logit or a score of −∞ rules
that token or text out, whatever the guide's weight. A score of +∞ from `weigh` means that the text has none yet.

In a chat, a scorer's prompt is the user's last turn, and its texts are answers, without a reasoning model's thoughts.
`prompts.chat_of` gives `weigh` the whole conversation.

A guide may also have a `name`, a `fingerprint` (any JSON value that changes when its effect does), `preferences`, and:

- `attach(lm, options)`, to refuse an LM or move to its device;
- `prompt(text, number)` and `finish(sample, prompt)`, to read prompts and give samples in a form of its own;
- `compose(prompts, write)`, to build a sample for each prompt from several calls of `write(prompts)`;
- `settled(text)`, the start of a growing text that its `finish` will not change, and that may therefore be streamed;
- `follow(tokens, prompt, rows)`, for a scorer that need not read a growing text from its start;
- `weigh_prefixes(rollouts)`, for a reward that scores all of a text's prefixes at once, or gives None where it cannot.

docs/guides.md says more. `saved.Guide` adds saving, loading and evaluation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from steerlet.errors import SteerletError, UserError
from steerlet.fingerprints import code_fingerprint
from steerlet.generation.prompts import Asked, Prompt
from steerlet.keys import Key
from steerlet.lm.decoding import DecodeState, Prefill
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes
from steerlet.lm.residual import Vectors
from steerlet.models.settings import Sampling
from steerlet.tokenization.tokens import Ids, Tokens

DECODING, SCORING = ("feed", "vectors", "steer", "adjust", "constrain"), ("score", "weigh")


@dataclass(frozen=True)
class Batch:
    """Texts to be written together. Row `context · copies + copy` draws by `keys[context][copy]`.

    Attributes:
        contexts: The tokens that the LM is given.
        prompts: What each context was made from.
        added: [contexts, longest, width], which is added to their embeddings.
        vectors: What guides add to the residual stream.
        changes: What adapters add to the LM's linear maps.
    """

    lm: FrozenLM
    contexts: list[Ids]
    keys: Sequence[Sequence[Key]]
    new_tokens: int
    prompts: Sequence[Prompt] = ()
    added: Tensor | None = None
    vectors: Vectors = field(default_factory=dict)
    changes: Changes = field(default_factory=dict)
    _prefills: list[Prefill] = field(default_factory=list)

    @property
    def copies(self) -> int:
        return len(self.keys[0])

    @property
    def rows(self) -> int:
        return len(self.contexts) * self.copies

    def with_keys(self, keys: Sequence[Sequence[Key]]) -> "Batch":
        """More rows for the same contexts, which are not read again."""
        return replace(self, keys=keys)

    def prefill(self) -> Prefill:
        """The contexts as the LM has read them."""
        if not self._prefills:
            self._prefills.append(self.lm.prefill(self.contexts, self.added, self.vectors, self.changes))
        return self._prefills[0]


Start = Callable[[Batch], DecodeState]


def unguided(batch: Batch) -> DecodeState:
    return batch.prefill().branch(batch.copies, batch.new_tokens)


class Wrapper:
    """A `DecodeState` that leaves all to the one inside. A guide's own overrides what it changes."""

    def __init__(self, inner: DecodeState) -> None:
        self.inner = inner

    def logits(self) -> Tensor:
        return self.inner.logits()

    def hidden(self) -> Tensor:
        return self.inner.hidden()

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)


@dataclass(frozen=True)
class Preferences:
    """What a guide asks of a call, where the caller has not said.

    Attributes:
        candidates: The pool behind each output.
        draws: Its scores are log-weights to draw by, and not only a ranking.
        min_dist: Candidates with a lower mean Dist-1/2/3 come last.
        new_tokens: A sample's length.
        separator: Text that is to follow each prompt.
        sampling: How tokens are drawn.
        chat: It was trained on prompts in the LM's chat template.
        lookahead: Positions that it reads past a sample's end.
        row_tokens: Rows that are longer than this get smaller batches, as each has a cache of its own.
        context_tokens: The most that the LM holds of a row at once.
        is_random: Its rows differ even under greedy decoding.
        scores_prefixes: Its score of an unfinished text means something, so as a reward it gives each token a share.
    """

    candidates: int = 1
    draws: bool = False
    min_dist: float = 0.0
    new_tokens: int | None = None
    separator: str = ""
    lookahead: int = 0
    row_tokens: float = math.inf
    context_tokens: float = math.inf
    is_random: bool = False
    scores_prefixes: bool = False
    chat: bool = False
    sampling: Sampling | None = None


AS_AN_ENERGY = Preferences(candidates=32, draws=True)


def has(guide: Any, *methods: str) -> bool:
    return any(callable(getattr(guide, name, None)) for name in methods)


def name_of(guide: Any) -> str:
    return str(getattr(guide, "name", None) or getattr(guide, "__name__", type(guide).__name__))


@dataclass(frozen=True)
class FunctionGuide:
    """A guide around a callable, which gives it its name and its fingerprint."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def fingerprint(self) -> str:
        return code_fingerprint(self.function)


@dataclass(frozen=True)
class Weighted:
    """A guide in a call. The weight multiplies its scores, its vectors, and its change to the logits under `adjust`."""

    guide: Any
    weight: float = 1.0
    label: str | None = None

    @property
    def name(self) -> str:
        """Its key among a sample's scores."""
        return self.label or name_of(self.guide)

    @property
    def fingerprint(self) -> Any:
        """A user's guide that gives none is known by its code."""
        return getattr(self.guide, "fingerprint", None) or code_fingerprint(self.guide)

    @property
    def preferences(self) -> Preferences:
        return getattr(self.guide, "preferences", AS_AN_ENERGY if has(self.guide, *SCORING) else Preferences())

    def text_scores(self, prompt: str, texts: list[str]) -> list[float]:
        given = self.guide.score(prompt, texts)
        try:
            scores = [float(value) for value in given]
        except (TypeError, ValueError):
            raise UserError(f"the scorer {self.name} must give a number for each text, not {given!r:.80}.") from None
        if len(scores) != len(texts):
            raise UserError(f"the scorer {self.name} gave {len(scores)} scores for {len(texts)} texts.")
        if not all(value < math.inf for value in scores):
            raise UserError(f"the scorer {self.name} gave NaN or +inf. Give a number, or -inf to rule a text out.")
        return scores

    def scores(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """[prompts, continuations], in fp64 on the CPU. Prompts have no BOS; a text that ended holds its EOS."""
        answers = [
            [prompt.answer_in(tokens, ids) if isinstance(prompt, Asked) else ids for ids in group]
            for prompt, group in zip(prompts, continuations, strict=True)
        ]
        given = [[tokens.ending if ids is None else ids for ids in group] for group in answers]
        is_thinking = torch.tensor([[ids is None for ids in group] for group in answers])
        return self._scores(tokens, prompts, given).masked_fill(is_thinking, torch.inf)

    def _scores(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        if not has(self.guide, "weigh"):
            rows = [
                self.text_scores(tokens.decode(prompt), [tokens.decode(ids, prompt) for ids in group])
                for prompt, group in zip(prompts, continuations, strict=True)
            ]
            return torch.tensor(rows, dtype=torch.float64)
        scores = self.guide.weigh(tokens, prompts, continuations).double().cpu()
        if scores.isnan().any():
            raise SteerletError(f"the {self.name} gave a score that is not a number, so its weights are broken.")
        return scores
