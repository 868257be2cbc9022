"""The voice guide: −E(y) = Σₜ s(hₜ, yₜ), where s(h, v) = b(v) + ⟨U h, e(v)⟩ is added to the logits."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from steerlet.data.documents import Document
from steerlet.generation.cards import SCORE_COMMAND, card, generating
from steerlet.generation.output_shift import LowRank, OutputShift
from steerlet.generation.prompts import neutral_context
from steerlet.generation.saved import Spec, trained_on
from steerlet.generation.score import EMPTY, Score
from steerlet.guides.voice.habits import WORD
from steerlet.guides.voice.prose import prose_of
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, force
from steerlet.tokenization.tokens import Ids

_TOKENS_AT_ONCE, _WORDS_AGAINST = 256, 10


@dataclass(frozen=True)
class VoiceSpec(Spec):
    """What a voice is, as steerlet.json holds it.

    Attributes:
        gain: Weight 1 is so many times the residual that was learned.
        poles: That residual's mean `log_ratios` on held-out replies of the LM, and on the writer's held-out texts.
    """

    width: int
    vocabulary: int
    rank: int
    chat: bool = False
    gain: float = 0.0
    poles: Sequence[float] = (0.0, 1.0)


def log_ratios(lm: FrozenLM, shift: LowRank, replies: Sequence[Reply]) -> list[Tensor]:
    """For each reply's tokens: log p(steered) − log p(plain), which is s less its local log Z."""
    layer, found = lm.output_layer, []
    with lm.running():
        factors = shift.token_factors(layer).T
        forced = force(lm, replies)
        for states, tokens in zip(
            forced.states[0].split(_TOKENS_AT_ONCE), forced.tokens.split(_TOKENS_AT_ONCE), strict=True
        ):
            log_p = layer.log_probs(states)
            log_q = shift.add_to(log_p.clone(), states, factors, layer.scale).log_softmax(-1)
            found.append((log_q - log_p).gather(1, tokens[:, None])[:, 0])
    return list(torch.cat(found).split([len(reply.ids) for reply in replies]))


class Voice(OutputShift):
    kind, title, spec_type = "voice", "a voice", VoiceSpec
    _loading: dict[str, Any]

    @classmethod
    def build(cls, spec: VoiceSpec) -> LowRank:
        down, up = torch.zeros(2, spec.width, spec.rank)
        return LowRank(down, up, torch.zeros(spec.vocabulary))

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        guide = super().load(folder, manifest, **loading)
        guide._loading = loading
        return guide

    @cached_property
    def _reader(self) -> FrozenLM:
        """Only scoring needs it."""
        return trained_on(self.spec, self.manifest, **getattr(self, "_loading", {}))

    def _against(self, lm: FrozenLM, ids: Ids, ratios: list[float]) -> list[tuple[str, float]]:
        """A word counts by the tokens that hold its first letter and its last, and those between."""
        pieces = [lm.tokens.decode([token], ids[max(place - 1, 0) : place]) for place, token in enumerate(ids)]
        ends, totals = list(accumulate(map(len, pieces))), Counter[str]()
        for word in WORD.finditer("".join(pieces)):
            own = ratios[bisect_right(ends, word.start()) : bisect_right(ends, word.end() - 1) + 1]
            totals[word[0].casefold()] += sum(own)  # type: ignore[assignment]
        worst = sorted(totals.items(), key=lambda pair: pair[1])[:_WORDS_AGAINST]
        return [(word, nats) for word, nats in worst if nats < 0]

    def score_with(self, lm: FrozenLM, text: str) -> Score:
        """A long text is read in pieces, each as a reply."""
        if not (ids := lm.tokens.continuations([text.strip()])[0]):
            return EMPTY
        context = neutral_context(lm.tokens, self.spec.chat)
        size = min(_TOKENS_AT_ONCE, (lm.limit or 2**30) - len(context))
        shift = self.times(1 / (self.spec.gain or 1)).network.to(lm.device)
        pieces = (Reply(context, ids[start : start + size]) for start in range(0, len(ids), size))
        ratios = torch.cat([log_ratios(lm, shift, [piece])[0] for piece in pieces])
        low, high = self.spec.poles
        place = (float(ratios.mean()) - low) / max(high - low, 1e-6)
        return Score(place, against=self._against(lm, ids, ratios.tolist()))

    def sound_alike(self, lm: FrozenLM, texts: list[str]) -> list[bool]:
        """Whether each is nearer to the writer than to the LM."""
        return [isinstance(place := self.score_with(lm, text).score, float) and place > 0.5 for text in texts]

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """Of what training would read: a conversation's last message, or a text's prose."""
        texts = (x.turns[-1]["content"] if x.turns else prose_of(x.text)[0] for x in documents)
        return [self.score_with(self._reader, text) for text in texts]

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A change to an LM's output layer that makes it word things as one writer does, at the cost of plain "
            "sampling. It holds none of their sentences, but it does tell which words they favour. Its score is no "
            "detector of model-written text."
        )
        uses = [generating("--guide THIS_FOLDER"), SCORE_COMMAND, "merge --guide THIS_FOLDER --out steered"]
        return card(manifest, "A voice", about, {"Rank": manifest["voice"]["rank"]}, uses)
