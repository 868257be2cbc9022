"""A value guide that shifts the output layer. Only stored exports hold one: the `value` recipe trains an adapter.

    logits = E (h + β U h)

h is the LM's last hidden state, E its output layer, U the learned matrix of low rank, and β the guide's weight.
"""

from dataclasses import dataclass
from typing import Any

import torch

from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.evaluation.sweep import aims_of, sweep
from steerlet.exports.cards import card, generating, quoted
from steerlet.guide_base.output_shift import LowRank, OutputShift
from steerlet.guide_base.saved import Spec
from steerlet.locations import without_path


@dataclass(frozen=True)
class ValueSpec(Spec):
    """What a value guide is, as steerlet.json holds it. `kl` is the most KL for each token that weight 1 may have."""

    width: int
    rank: int
    reward: str
    against: str | None
    kl: float | None
    chat: bool = False


class Value(OutputShift):
    """A low-rank shift of the LM's output layer, toward a reward."""

    kind = "value"
    title = "a value guide"
    spec_type = ValueSpec

    @classmethod
    def build(cls, spec: ValueSpec) -> LowRank:  # type: ignore[override]
        down, up = torch.zeros(2, spec.width, spec.rank)
        return LowRank(down, up)

    @property
    def about(self) -> str:
        names = [name for name in (self.spec.reward, self.spec.against) if name]
        return " less ".join(quoted(without_path(name)) for name in names)

    def evaluate(self, request: Request) -> Report:
        return sweep(self, aims_of(self, request), request)

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["value"]
        about = (
            "A low-rank change to an LM's output layer, which steers toward a reward at the cost of plain sampling. "
            "A negative weight steers away. It has the reward's biases, and promises nothing of any one text."
        )
        weight_1 = "the reward's own scale"
        if spec["kl"]:
            weight_1 = f"a KL of at most {spec['kl']} nats a token"
        facts = {"Reward": self.about, "Weight 1": weight_1, "Rank": spec["rank"]}
        uses = [generating("--guide THIS_FOLDER"), "merge --guide THIS_FOLDER --out steered"]
        return card(manifest, "A value guide", about, facts, uses)
