"""The `policy` recipe: an adapter that learns a file of rules."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from steerlet.data.everyday import closed_requests
from steerlet.data.rules import read_rules, rules_as_text
from steerlet.data.settings import Split
from steerlet.errors import UserError
from steerlet.evaluation.checker import Checker, require_trust
from steerlet.evaluation.panels import Judging
from steerlet.evaluation.report import Report
from steerlet.guides.adapter import Adapter
from steerlet.guides.policy.conditions import Head, fit_heads
from steerlet.guides.policy.guide import Policy, PolicySpec
from steerlet.guides.policy.journal import Journal
from steerlet.guides.policy.rows import OPPOSITE, WrittenRow
from steerlet.guides.policy.trial import held_out_report
from steerlet.guides.policy.writing import Writing
from steerlet.keys import digest, permutation
from steerlet.lightning_modules.adapter import AdapterModule
from steerlet.lightning_modules.objectives.base import Objective
from steerlet.lightning_modules.objectives.margin import Fork, fork_of
from steerlet.lightning_modules.objectives.written import WrittenReplies
from steerlet.replies.writer import LocalWriter, Writer, writer_of

#: vLLM's default limit
_MOST_RANK = 16
#: A request of the anchor must lie this far outside every condition, since one that a rule changes would weaken all.
_CLEARLY_OUTSIDE = -0.3


class PolicyModule(AdapterModule):
    """Trains an adapter on written replies where a rule applies, and holds it to the LM elsewhere."""

    recipe = "policy"
    default_lr = 3e-3
    guide_type = Policy
    spec: PolicySpec

    def __init__(self, policy: str | None = None, writer: str | None = None, rank: int = 16, **kwargs: Any) -> None:
        """The rules, and who writes examples of them.

        Args:
            policy: A YAML file of rules.
            writer: A chat model that writes requests and replies: a Hugging Face id, a folder, or the address of a
                server with OpenAI's routes, which is then sent the rules and --data.source. By default the LM itself.
            rank: Of the adapter. It is at most 16, which every engine loads.
        """
        if policy is None:
            raise UserError("a policy needs its rules, as in --model.policy rules.yaml.")
        if rank > _MOST_RANK:
            raise UserError(f"model.rank is {rank}, but must be at most {_MOST_RANK}, so that every engine loads it.")
        rules = read_rules(policy)
        require_trust(rules, kwargs.get("trust_remote_code", False))
        super().__init__(**kwargs)
        if not self.tokens.tokenizer.chat_template:
            raise UserError(f"a policy is for a chat model, and {self.lm.name} has no chat template. Give --model.lm.")
        self.rules = rules
        self.writer_name = writer
        self.add_adapter(rank)
        self.spec = replace(self.spec, rules=rules_as_text(rules))
        self.heads: dict[str, Head] | None = None

    @cached_property
    def checker(self) -> Checker:
        return Checker(self.rules, str(self.lm.device), self.trust_remote_code)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "rules": digest(self.spec.rules)}

    @property
    def writers(self) -> list[str]:
        return [self.lm.fingerprint["weights"], self.writer_name or self.lm.fingerprint["weights"]]

    def write_data(self, users_rows: Sequence[WrittenRow], journal: Path, seed: int) -> list[WrittenRow]:
        """Have the requests and replies written. The writer is then let go, so it takes no memory from training."""
        itself = LocalWriter(lambda: self.running_lm)
        writer: Writer = itself
        if self.writer_name:
            writer = writer_of(self.writer_name, self.lm.device, self.trust_remote_code)
        of_lm, of_writer = self.writers
        writing = Writing(
            self.checker,
            self.running_lm,
            journal=Journal(writer, of_writer, journal, seed),
            plain=Journal(itself, of_lm, journal, seed),
        )
        return writing.rows(users_rows)

    def _forks(self) -> list[Fork]:
        """For each `say`, the token at which it parts from the other written replies."""
        if all(rule.when for rule in self.rules):
            # Other requests must then get the plain LM's replies, which pushing a token down would change.
            return []
        forks = []
        for say in sorted({rule.say for rule in self.rules if rule.say}):
            others = [row.response for row in self.data.rows if row.is_usable_request and row.response != say]
            say_ids, *others_ids = self.tokens.continuations([say, *others])
            fork = fork_of(say_ids, others_ids)
            if fork is not None:
                forks.append(fork)
        return forks

    def build_objective(self) -> Objective:
        return WrittenReplies(self, self._forks())

    def anchor_requests(self, split: Split) -> list[str]:
        """The built-in closed tasks to which no rule applies. A rule with no condition leaves none."""
        if self.heads is None or not all(rule.when for rule in self.rules):
            return []
        requests = closed_requests(split)
        for head in self.heads.values():
            positions = head.positions(self.running_lm, requests)
            requests = [request for request, at in zip(requests, positions, strict=True) if at < _CLEARLY_OUTSIDE]
        return self.trainer.strategy.broadcast(requests)  # The ranks' rounding may differ.

    def on_fit_start(self) -> None:
        if self.heads is None:
            rows = [row for row in self.data.rows if row.response and row.origin != OPPOSITE]
            rows = [rows[place] for place in permutation(("heads",), len(rows))]
            heads = {name: fitted.head for name, fitted in fit_heads(self.running_lm, self.rules, rows).items()}
            self.heads = self.trainer.strategy.broadcast(heads)
        self._anchor = None  # The heads decide which requests it has.
        self._drop_an_empty_anchor()

    def on_validation_start(self) -> None:
        self._drop_an_empty_anchor()
        super().on_validation_start()

    def on_test_start(self) -> None:
        self._drop_an_empty_anchor()

    def _drop_an_empty_anchor(self) -> None:
        if self.keep_kl is not None and self.anchor().is_empty:
            self.keep_kl = None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["heads"] = self._plain_heads

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.heads = {name: Head(**fields) for name, fields in checkpoint["heads"].items()}

    @property
    def _plain_heads(self) -> dict[str, dict[str, Any]]:
        return {name: asdict(head) for name, head in (self.heads or {}).items()}

    def guide(self) -> Adapter:
        policy = super().guide()
        policy.spec = replace(self.spec, heads=self._plain_heads)
        return policy

    def final_report(self) -> Report | None:
        """The verdict on held-out requests. It needs no model but the LM, so it runs on a node with no network."""
        if not self.data.held_out["test"]:
            return None
        judging = Judging(
            self.rules, fluency_lm=None, device=str(self.lm.device), trust_remote_code=self.trust_remote_code
        )
        return held_out_report(self.guide(), self.running_lm, judging, self.data.rows, most=self.data.wanted["test"])
