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

docs/guides.md says more. `guide_base.saved.Guide` adds saving, loading and evaluation.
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

#: The methods by which a guide takes part in writing a text, and those by which it scores one
DECODING = ("feed", "vectors", "steer", "adjust", "constrain")
SCORING = ("score", "weigh")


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


#: What reads a batch's contexts, and gives the state that decoding goes on from
Start = Callable[[Batch], DecodeState]


def unguided(batch: Batch) -> DecodeState:
    """The `Start` of the LM alone."""
    return batch.prefill().branch(batch.copies, batch.new_tokens)


class Wrapper:
    """A `DecodeState` that passes every call to the one inside. A guide's subclass overrides what it changes."""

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


#: Those of a scorer that states none
AS_AN_ENERGY = Preferences(candidates=32, draws=True)


def has(guide: object, *methods: str) -> bool:
    """Whether a guide has any of these methods."""
    return any(callable(getattr(guide, name, None)) for name in methods)


def name_of(guide: Any) -> str:
    """A guide's own `name`, or else that of its function or class."""
    if getattr(guide, "name", None):
        return str(guide.name)
    return str(getattr(guide, "__name__", type(guide).__name__))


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
        """What changes when the guide's effect does. A user's guide that gives none is known by its code."""
        return getattr(self.guide, "fingerprint", None) or code_fingerprint(self.guide)

    @property
    def preferences(self) -> Preferences:
        default = AS_AN_ENERGY if has(self.guide, *SCORING) else Preferences()
        return getattr(self.guide, "preferences", default)

    def text_scores(self, prompt: str, texts: list[str]) -> list[float]:
        """What the guide's `score` gives for each text, checked."""
        result = self.guide.score(prompt, texts)
        try:
            scores = [float(value) for value in result]
        except (TypeError, ValueError):
            raise UserError(f"the scorer {self.name} must give a number for each text, not {result!r:.80}.") from None
        if len(scores) != len(texts):
            raise UserError(f"the scorer {self.name} gave {len(scores)} scores for {len(texts)} texts.")
        if not all(value < math.inf for value in scores):
            raise UserError(f"the scorer {self.name} gave NaN or +inf. Give a number, or -inf to rule a text out.")
        return scores

    def scores(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """The guide's scores, [prompts, continuations], in fp64 on the CPU.

        Prompts have no BOS, and a text that ended holds its EOS. A reply that is still within its thoughts has no
        answer to score yet, and gets +∞.
        """
        answers = []
        is_thinking = []
        for prompt, group in zip(prompts, continuations, strict=True):
            of_prompt: list[Ids | None] = list(group)
            if isinstance(prompt, Asked):
                of_prompt = [prompt.answer_in(tokens, ids) for ids in group]
            is_thinking.append([ids is None for ids in of_prompt])
            answers.append([tokens.ending if ids is None else ids for ids in of_prompt])
        return self._scores(tokens, prompts, answers).masked_fill(torch.tensor(is_thinking), torch.inf)

    def _scores(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        if not has(self.guide, "weigh"):
            rows = []
            for prompt, group in zip(prompts, continuations, strict=True):
                texts = [tokens.decode(ids, prompt) for ids in group]
                rows.append(self.text_scores(tokens.decode(prompt), texts))
            return torch.tensor(rows, dtype=torch.float64)
        scores = self.guide.weigh(tokens, prompts, continuations).double().cpu()
        if scores.isnan().any():
            raise SteerletError(f"the {self.name} gave a score that is not a number, so its weights are broken.")
        return scores
