"""The value guide: logits = E (h + β U h), where U has low rank. The shift comes before any scale or cap.

E's mean row is left out of the shift. That moves all logits alike, which a softmax ignores, but a cap and bf16 do not.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from steerlet.errors import UserError
from steerlet.generation.cards import card, generating, quoted
from steerlet.generation.contract import Batch, Preferences, Start, Wrapper
from steerlet.generation.options import Options
from steerlet.generation.saved import Guide, Spec
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.output_layer import OutputLayer
from steerlet.locations import without_path
from steerlet.models.pretrained import weights_fingerprint, weights_of


@dataclass(frozen=True)
class ValueSpec(Spec):
    """What a value guide is, as steerlet.json holds it. `kl` is the most KL for each token that weight 1 may have."""

    width: int
    rank: int
    reward: str
    against: str | None
    kl: float | None
    chat: bool = False


class LowRank(nn.Module):
    """U = up · downᵀ."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(part.detach().float().contiguous(), False) for part in (down, up))

    def token_factors(self, layer: OutputLayer) -> Tensor:
        """E · up, [vocabulary, rank]."""
        factors = layer.times(self.up)
        return factors - factors.mean(0)


class _Shifted(Wrapper):
    """`factors` [rank, vocabulary] hold the layer's scale."""

    def __init__(self, inner: DecodeState, layer: OutputLayer, down: Tensor, factors: Tensor) -> None:
        super().__init__(inner)
        self.layer, self.down, self.factors = layer, down, factors

    def logits(self) -> Tensor:
        logits, hidden, layer = self.inner.logits(), self.inner.hidden().float(), self.layer
        if layer.cap is None:
            return logits.addmm_(hidden @ self.down, self.factors)
        before = layer.uncapped(hidden)  # Other guides may have changed the logits, so the cap cannot be undone.
        return logits.add_(layer.capped(before.addmm(hidden @ self.down, self.factors)) - layer.capped(before))


class Value(Guide):
    kind, title, spec_type = "value", "a value guide", ValueSpec
    _factors: Tensor | None = None

    @classmethod
    def build(cls, spec: ValueSpec) -> LowRank:
        return LowRank(*torch.zeros(2, spec.width, spec.rank))

    @classmethod
    def summed(cls, guides: Sequence[tuple["Value", float]]) -> Self:
        """Σ β U as one guide. Under a cap, shifts one after another would not add up as they do in a merged model."""
        first = guides[0][0]
        for other, _ in guides:
            if other.spec.fingerprint != first.spec.fingerprint:
                raise UserError(f"these value guides are for two LMs, {first.spec.lm} and {other.spec.lm}. Give one's.")
        down = torch.cat([one.network.down.cpu() for one, _ in guides], dim=1)
        up = torch.cat([weight * one.network.up.cpu() for one, weight in guides], dim=1)
        is_chat = any(one.spec.chat for one, _ in guides)
        whole = cls(LowRank(down, up), replace(first.spec, rank=down.shape[1], chat=is_chat))
        whole.manifest = first.manifest
        return whole

    @property
    def preferences(self) -> Preferences:
        return Preferences(chat=self.spec.chat)

    def check_serves(self, lm: FrozenLM) -> None:
        if lm.fingerprint != self.spec.fingerprint:
            raise UserError(
                f"this value guide was trained on {self.spec.lm}, and {lm.name} is another model. Train one on that: "
                f"steerlet train --config value --model.lm {lm.name} --model.reward {self.spec.reward}"
            )

    def attach(self, lm: FrozenLM, options: Options) -> None:
        self.check_serves(lm)
        self.network.to(lm.device)
        with lm.running():
            self._factors = (lm.output_layer.scale * self.network.token_factors(lm.output_layer)).T.contiguous()

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        assert self._factors is not None
        return _Shifted(start(batch), batch.lm.output_layer, self.network.down, self._factors)

    def shifted(self, states: Tensor) -> Tensor:
        """h + β U h"""
        return states + states.float() @ self.network.down @ self.network.up.T

    @contextmanager
    def hooked(self, model: Any) -> Iterator[None]:
        """Inside a live `transformers` model, for its own `generate`. A `LogitsProcessor` would get no states."""
        if weights_fingerprint(weights_of(model)) != self.spec.fingerprint["weights"]:
            raise UserError(
                f"this value guide was trained on {self.spec.lm}, and {model.name_or_path} is another model."
            )
        head = model.get_output_embeddings()
        network = self.network.to(head.weight.device)
        factors = network.token_factors(OutputLayer(head.weight.detach())).T

        def shift(_: Any, given: tuple[Tensor], logits: Tensor) -> Tensor:
            with torch.autocast(logits.device.type, enabled=False):
                return logits.float() + given[0].float() @ network.down @ factors

        with head.register_forward_hook(shift):
            yield

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["value"]
        about = (
            "A low-rank change to an LM's output layer, which steers toward a reward at the cost of plain sampling. "
            "A negative weight steers away. It has the reward's biases, and promises nothing of any one text."
        )
        facts = {
            "Reward": " less ".join(quoted(without_path(spec[name])) for name in ("reward", "against") if spec[name])
        }
        facts["Weight 1"] = f"a KL of at most {spec['kl']} nats a token" if spec["kl"] else "the reward's own scale"
        uses = [generating("--guide THIS_FOLDER"), "merge --guide THIS_FOLDER --out steered"]
        return card(manifest, "A value guide", about, {**facts, "Rank": spec["rank"]}, uses)
