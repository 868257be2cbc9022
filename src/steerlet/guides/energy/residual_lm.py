"""RALM, the energy paper's locally normalised baseline: a second LM whose logits are added to the frozen LM's."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.cards import card, generating
from steerlet.generation.contract import Batch, Start, Wrapper
from steerlet.generation.export import write_lm_export
from steerlet.generation.options import Options
from steerlet.generation.saved import Guide, Spec
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.tokenization.tokens import Tokens


class _Summed(Wrapper):
    def __init__(self, inner: DecodeState, second: DecodeState) -> None:
        self.inner, self.second = inner, second

    def logits(self) -> Tensor:
        return self.inner.logits().add_(self.second.logits())

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.second.step(tokens)

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.second.select(rows)


class ResidualLM(Guide):
    kind, title, flag = "residual_lm", "a residual LM", "--residual"

    def __init__(self, second: FrozenLM, spec: Spec) -> None:
        super().__init__(second.model, spec)
        self.second = second

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.second.fingerprint

    def attach(self, lm: FrozenLM, options: Options) -> None:
        if self.spec.fingerprint != lm.fingerprint:
            raise UserError(
                f"this residual LM was trained beside {self.spec.lm}, and {lm.name} is another model. Train one: "
                f"steerlet train --config residual_lm --model.lm {lm.name} --data.source YOUR_TEXTS"
            )

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        second = self.second.prefill(list(map(self.second.tokens.after_bos, batch.contexts)))
        return _Summed(start(batch), second.branch(batch.copies, batch.new_tokens))

    def evaluate(self, request: Any) -> None:
        raise UserError(
            f"a residual LM is measured beside an energy: steerlet evaluate ENERGY --compare {request.guide}"
        )

    def save(self, folder: Any, training: dict[str, Any] | None = None) -> None:
        write_residual_lm(Path(folder), self.network, self.second.tokens, self.spec, training or {})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], lm: FrozenLM | None = None, **loading: Any) -> Self:
        return cls(load_lm(folder, **loading), cls.read_spec(folder, manifest))


def write_residual_lm(folder: Path, model: Any, tokens: Tokens, spec: Spec, training: dict[str, Any]) -> None:
    manifest = {"kind": ResidualLM.kind, ResidualLM.kind: asdict(spec), "training": training}
    about = "A second causal LM, whose logits are added to those of the frozen LM below. Alone it means nothing."
    text = card(manifest, "A residual LM", about, {}, [generating("--residual THIS_FOLDER")])
    write_lm_export(folder, model, tokens.tokenizer, manifest, text)
