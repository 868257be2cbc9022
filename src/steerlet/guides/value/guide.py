"""A value guide that shifts the output layer: logits = E (h + β U h). Only stored exports hold one."""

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
    kind, title, spec_type = "value", "a value guide", ValueSpec

    @classmethod
    def build(cls, spec: ValueSpec) -> LowRank:
        return LowRank(*torch.zeros(2, spec.width, spec.rank))

    @property
    def about(self) -> str:
        return " less ".join(quoted(without_path(name)) for name in (self.spec.reward, self.spec.against) if name)

    def evaluate(self, request: Request) -> Report:
        return sweep(self, aims_of(self, request), request)

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["value"]
        about = (
            "A low-rank change to an LM's output layer, which steers toward a reward at the cost of plain sampling. "
            "A negative weight steers away. It has the reward's biases, and promises nothing of any one text."
        )
        facts = {"Reward": self.about}
        facts["Weight 1"] = f"a KL of at most {spec['kl']} nats a token" if spec["kl"] else "the reward's own scale"
        uses = [generating("--guide THIS_FOLDER"), "merge --guide THIS_FOLDER --out steered"]
        return card(manifest, "A value guide", about, {**facts, "Rank": spec["rank"]}, uses)
