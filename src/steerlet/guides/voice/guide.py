"""The voice guide: an adapter that learned from someone's writing, and can also say how like it a text is."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from steerlet.exports.cards import SCORE_COMMAND, card, generating
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.guides.voice.likeness import Likeness
from steerlet.guides.voice.requests import Requests
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, token_log_probs
from steerlet.tokenization.tokens import Ids


@dataclass(frozen=True)
class VoiceSpec(AdapterSpec):
    """What a voice is, as steerlet.json holds it.

    Attributes:
        poles: A token's mean log-ratio in held-out texts of the LM, and in those of the writer.
        piece_tokens: The length of the pieces that it learned from, and reads a text in.
    """

    poles: Sequence[float] = (0.0, 0.0)
    piece_tokens: int = 128


class Voice(Likeness, Adapter):
    """An adapter that writes as someone does, and scores how much a text is like theirs."""

    kind = "voice_adapter"
    title = "a voice"
    spec_type = VoiceSpec

    def log_ratios(self, lm: FrozenLM, ids: Ids) -> list[float]:
        """The text is read in pieces, each as the reply to a request for its keywords, as the poles' texts were."""
        size = self.spec.piece_tokens
        requests = Requests(lm.tokens, self.spec.chat, room=(lm.limit or sys.maxsize) - size)
        ratios: list[float] = []
        for start in range(0, len(ids), size):
            piece = ids[start : start + size]
            # `whole` may encode the piece anew, and a ratio is wanted for each token as it was given.
            reply = Reply(requests.whole(piece).context, piece)
            with lm.running():
                log_p = token_log_probs(lm, [reply])
                with self.hook(lm.model):
                    log_q = token_log_probs(lm, [reply])
            ratios += (log_q - log_p).tolist()
        return ratios

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A LoRA adapter that makes an LM word things as one writer does, at the cost of plain sampling. This "
            "folder is also one that PEFT loads. It was trained on their text, so treat it as you would that text: it "
            "may repeat their phrases. Its score is no detector of model-written text."
        )
        uses = [
            generating("--guide THIS_FOLDER"),
            SCORE_COMMAND,
            "merge --guide THIS_FOLDER --format gguf --out voice.gguf",
        ]
        return card(manifest, "A voice", about, {"Rank": self.spec.rank}, uses)
