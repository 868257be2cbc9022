"""RALM, the energy paper's locally normalised baseline: a second LM whose logits are added to the frozen LM's.

The paper is Deng et al., ICLR 2020, arXiv 2004.11714.
"""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.evaluation.request import Request
from steerlet.exports.cards import card, generating
from steerlet.exports.export import load_weights, write_export, write_lm_export
from steerlet.generation.contract import Batch, Preferences, Start, Wrapper
from steerlet.generation.options import Options
from steerlet.guide_base.saved import Guide, Spec, trained_on
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference
from steerlet.lm.loading import load_lm
from steerlet.networks.lora import sharing_lm, with_lora, without_base
from steerlet.tokenization.tokens import Tokens


@dataclass(frozen=True)
class ResidualSpec(Spec):
    """What a residual LM is, as steerlet.json holds it. With a rank, the export holds an adapter alone."""

    lora_rank: int = 0
    chat: bool = False


def zero_output_layer(model: Any) -> None:
    """Give an LM an output layer of zeros, untied from its embeddings."""
    model.config.tie_word_embeddings = False
    head = model.get_output_embeddings()
    for name, parameter in list(head.named_parameters()):
        setattr(head, name, torch.nn.Parameter(torch.zeros_like(parameter)))


def adapted_residual(lm: FrozenLM, rank: int) -> Any:
    """A second LM on the first one's weights. Its logits are all the adapter's."""
    model = sharing_lm(lm)
    zero_output_layer(model)
    return with_lora(model, rank, on_output=True)


class _Summed(Wrapper):
    """Decodes from P(x_t | x_<t) · Q(x_t | x_<t), by adding the second LM's logits to the first's."""

    def __init__(self, inner: DecodeState, second: DecodeState) -> None:
        self.inner = inner
        self.second = second

    def logits(self) -> Tensor:
        return self.inner.logits().add_(self.second.logits())

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.second.step(tokens)

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.second.select(rows)


class ResidualLM(Guide):
    """A trained second LM as a guide. It steers only the LM that it was trained beside."""

    kind = "residual_lm"
    title = "a residual LM"
    flag = "--residual"
    spec_type = ResidualSpec

    def __init__(self, second: FrozenLM, spec: ResidualSpec) -> None:
        super().__init__(second.model, spec)
        self.second = second

    @property
    def fingerprint(self) -> dict[str, str]:
        return {part: self.second.fingerprint[part] for part in ("weights", "tokenizer")}

    @property
    def preferences(self) -> Preferences:
        return Preferences(chat=self.spec.chat)

    def attach(self, lm: FrozenLM, options: Options) -> None:
        if difference(self.spec.fingerprint, lm.fingerprint):
            raise UserError(
                f"this residual LM was trained beside {self.spec.lm}, and {lm.name} is another model. Train one: "
                f"steerlet train --config residual_lm --model.lm {lm.name} --data.source YOUR_TEXTS"
            )

    def steer(self, batch: Batch, start: Start) -> DecodeState:
        contexts = [self.second.tokens.after_bos(context) for context in batch.contexts]
        second = self.second.prefill(contexts)
        return _Summed(start(batch), second.branch(batch.copies, batch.new_tokens))

    def evaluate(self, request: Request) -> None:
        raise UserError(
            f"a residual LM is measured beside an energy: steerlet evaluate ENERGY --compare {request.guide}"
        )

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        write_residual_lm(Path(folder), self.network, self.second.tokens, self.spec, training or {})

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], lm: FrozenLM | None = None, **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        if not spec.lora_rank:
            return cls(load_lm(folder, **loading), spec)
        lm = trained_on(spec, manifest, lm, **loading)
        model = adapted_residual(lm, spec.lora_rank)
        load_weights(folder, model, only=without_base(model))
        return cls(FrozenLM(model, lm.tokens, str(folder)), spec)


def write_residual_lm(folder: Path, model: Any, tokens: Tokens, spec: ResidualSpec, training: dict[str, Any]) -> None:
    """Write the export of a second LM: its adapter, or else the whole model."""
    manifest = {"kind": ResidualLM.kind, ResidualLM.kind: asdict(spec), "training": training}
    about = "A second causal LM, whose logits are added to those of the frozen LM below. Alone it means nothing."
    card_text = card(manifest, "A residual LM", about, {}, [generating("--residual THIS_FOLDER")])
    if spec.lora_rank:
        write_export(folder, manifest, without_base(model), card_text, {})
    else:
        write_lm_export(folder, model, tokens.tokenizer, manifest, card_text)
