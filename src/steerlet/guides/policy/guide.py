"""The policy guide: an adapter that keeps a file of rules, and can say where logged conversations break them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from steerlet import private
from steerlet.data.documents import Document
from steerlet.data.rules import Rule, as_system_prompt, parse_rules
from steerlet.errors import UserError
from steerlet.evaluation.checker import Checker
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.evaluation.settings import Shared
from steerlet.exports.cards import card, generating
from steerlet.guide_base.saved import trained_on
from steerlet.guide_base.score import Score
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.guides.policy.audit import Audit, marks_of
from steerlet.guides.policy.conditions import Head
from steerlet.guides.policy.rows import WRITTEN, read_rows
from steerlet.guides.policy.trial import held_out_report
from steerlet.lm.frozen import FrozenLM

_NO_BOUNDARY = "It makes the rules likely, and is no security boundary: a user who tries can get past it."


@dataclass(frozen=True)
class PolicySpec(AdapterSpec):
    """What an export says of a policy.

    Attributes:
        rules: The rules as YAML, which an export withholds as it does a prompt.
        heads: By a rule's name, the fields of its condition's `Head`.
    """

    rules: str = ""
    heads: dict[str, dict[str, Any]] = field(default_factory=dict)


class Policy(Adapter):
    """An adapter that learned a file of rules, with a head for each rule's condition."""

    kind = "policy"
    title = "a policy"
    spec_type = PolicySpec
    #: Where it was loaded from, and with which keywords of `steerlet.load`
    _folder = Path()
    _loading: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        guide = super().load(folder, manifest, **loading)
        guide._folder = folder
        guide._loading = loading
        return guide

    @cached_property
    def rules(self) -> list[Rule]:
        if private.is_reference(self.spec.rules):
            raise UserError("an export leaves a policy's rules out, as it does any prompt. Give the run's own folder.")
        return parse_rules(self.spec.rules, self._folder / "steerlet.json")

    @property
    def instruction(self) -> str | None:
        """The system prompt that it stands in for, where its rules are at hand."""
        if private.is_reference(self.spec.rules):
            return None
        return as_system_prompt(self.rules)

    @property
    def _heads(self) -> dict[str, Head]:
        return {name: Head(**fields) for name, fields in self.spec.heads.items()}

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self.rules, self._loading.get("device"), self._loading.get("trust_remote_code", False))

    @cached_property
    def _reader(self) -> FrozenLM | None:
        """The LM whose states the heads read. With no condition there is no head, and it is not loaded."""
        if not self.spec.heads:
            return None
        return trained_on(self.spec, self.manifest, **self._loading)

    def audit(self) -> Audit:
        """An empty audit, to add logged conversations to."""
        return Audit(self._checker, self._heads, self._reader)

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """For each rule that applied to a conversation, or whose `say` came in it: the share of turns that kept it."""
        outcomes: list[dict[str, list[bool]]] = [{} for _ in documents]
        for mark in marks_of(self._checker, self._heads, self._reader, documents):
            if mark.applies or mark.holds:
                outcomes[mark.turn.conversation].setdefault(mark.rule, []).append(not mark.is_broken)
        scores = []
        for by_rule in outcomes:
            shares = {rule: sum(turns) / len(turns) for rule, turns in by_rule.items()}
            scores.append(Score(shares))
        return scores

    def evaluate(self, request: Request) -> Report:
        """The verdict with which its training ended."""
        written = self._folder.parent / WRITTEN
        if request.prompts or not written.is_file():
            raise UserError("to judge a policy on prompts of your own, give --prompts and --checks RULES.yaml.")
        protocol = request.protocol(Shared, "lm")
        lm = trained_on(self.spec, self.manifest, request.lm, device=request.device)
        trust_remote_code = self._loading.get("trust_remote_code", False)
        judging = Judging(self.rules, fluency_lm=None, damage=request.damage, trust_remote_code=trust_remote_code)
        return held_out_report(self, lm, judging, read_rows(written, self.rules), protocol.split, protocol.seed)

    @property
    def about(self) -> str:
        return f"a file of rules. {_NO_BOUNDARY}"

    def card(self, manifest: dict[str, Any]) -> str:
        about = (
            "A LoRA adapter that learned a file of rules from model-written requests and replies, and needs no system "
            f"prompt. This folder is also one that PEFT loads. {_NO_BOUNDARY}"
        )
        if not manifest["training"].get("verdict"):
            about += " **It has no verdict, so nothing shows that it keeps its rules.**"
        uses = [generating("--guide THIS_FOLDER"), "merge --guide THIS_FOLDER --format gguf --out policy.gguf"]
        return card(manifest, "A policy", about, {"Rank": self.spec.rank}, uses)
