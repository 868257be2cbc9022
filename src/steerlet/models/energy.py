"""A residual energy as a guide: P_joint(y | c) ∝ P(y | c) · exp s(c, y), with s = −E."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from steerlet.data.documents import Document
from steerlet.errors import UserError
from steerlet.lm.devices import pick_device
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.lm.pretrained import BUILDING, pretrained
from steerlet.lm.tokens import Ids, Tokens
from steerlet.models import export
from steerlet.models.cards import energy_card
from steerlet.models.networks import BidirectionalEnergy, CausalEnergy, EnergyNetwork, LightEnergy
from steerlet.models.windows import prompt_and_response

_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class EnergySpec:
    """What an energy was trained on, as steerlet.json holds it."""

    network: str
    lm: str
    fingerprint: dict[str, str]
    prefix_tokens: int
    continuation_tokens: int
    context_tokens: int | None
    negatives: dict[str, float]
    every_prefix: bool = False
    separator: str = ""  # What follows each prompt, in a conditional task


class Energy(export.Exported):
    kind = "energy"

    def __init__(self, network: EnergyNetwork, spec: EnergySpec) -> None:
        self.network = network
        self.spec = spec
        self.tokens = network.tokens

    @property
    def lm(self) -> FrozenLM | None:
        """The LM that it was trained on, where the network holds it anyway."""
        return self.network.lm if isinstance(self.network, LightEnergy) else None

    def _scores(self, prefixes: list[Ids], groups: list[list[Ids]]) -> Tensor:
        prefixes = [prefix[-self.spec.prefix_tokens :] for prefix in prefixes]
        step = max(_ROWS_AT_ONCE // len(groups[0]), 1)
        with torch.no_grad():
            parts = [self.network(prefixes[i : i + step], groups[i : i + step]) for i in range(0, len(prefixes), step)]
        return torch.cat(parts).double().cpu()

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """s for each prompt's continuations, which are ids of `tokens`.

        s is a log-ratio, so a continuation longer than those of training is scored block by block and the blocks add.
        A short last block counts by its length, unless the energy knows prefixes.
        """
        if tokens.fingerprint != self.tokens.fingerprint:
            continuations = [
                [self._retokenize(tokens, ids, prompt) for ids in group]
                for prompt, group in zip(prompts, continuations, strict=True)
            ]
            prompts = self.tokens.encode([tokens.decode(prompt) for prompt in prompts])
        size = self.spec.continuation_tokens
        scores = self._scores(prompts, [[ids[:size] for ids in group] for group in continuations])
        later = [
            ((row, column), (prompts[row], ids, start))
            for row, group in enumerate(continuations)
            for column, ids in enumerate(map(self.tokens.through_eos, group))
            for start in range(size, len(ids), size)
        ]
        if later:
            for (place, _), score in zip(later, self.later_windows([window for _, window in later]), strict=True):
                scores[place] += score
        return scores

    def later_windows(self, windows: list[tuple[Ids, Ids, int]]) -> Tensor:
        """s of the block from `start` on, for each (prompt, continuation, start). Equal ones are scored once."""
        size = self.spec.continuation_tokens
        pairs = [
            (tuple((prompt + ids[:start])[-self.spec.prefix_tokens :]), tuple(ids[start : start + size]))
            for prompt, ids, start in windows
        ]
        places = {pair: place for place, pair in enumerate(dict.fromkeys(pairs))}
        scores = self._scores([list(before) for before, _ in places], [[list(block)] for _, block in places])[:, 0]
        shares = [1 if self.spec.every_prefix or b[-1] == self.tokens.eos else len(b) / size for _, b in places]
        return (scores * torch.tensor(shares))[[places[pair] for pair in pairs]]

    def _retokenize(self, tokens: Tokens, ids: Ids, prompt: Ids) -> Ids:
        own = self.tokens.encode([tokens.decode(ids, prompt)])[0]
        has_ended = ids[-1] == tokens.eos or not own
        return [*own, self.tokens.eos] if has_ended and self.tokens.eos is not None else own or [0]

    def score_documents(self, documents: Sequence[Document]) -> list[float | None]:
        """A conditional energy scores a row's response, given its prompt."""
        scores = self.score_texts([document.text if document.text.strip() else "" for document in documents])
        for row, document in enumerate(documents):
            if self.spec.separator and (pair := prompt_and_response(self.tokens, document)):
                scores[row] = float(self.weigh(self.tokens, [pair[0]], [[pair[1]]]))
        return scores

    def score_texts(self, texts: Sequence[str]) -> list[float | None]:
        """The mean s of each text's windows, which are cut from its end. A text of no tokens has none."""
        size, stride = self.spec.continuation_tokens, self.spec.prefix_tokens + self.spec.continuation_tokens
        owners, prefixes, continuations = [], [], []
        for owner, ids in enumerate(self.tokens.encode(texts)):
            for end in range(len(ids), 0, -stride):
                if end > size or end == len(ids):
                    owners.append(owner)
                    prefixes.append(ids[max(end - stride, 0) : max(end - size, 0)])
                    continuations.append([ids[max(end - size, 0) : end]])
        found: list[list[float]] = [[] for _ in texts]
        if owners:
            for owner, score in zip(owners, self._scores(prefixes, continuations)[:, 0].tolist(), strict=True):
                found[owner].append(score)
        return [sum(scores) / len(scores) if scores else None for scores in found]

    def save(self, folder: Path, training: dict[str, Any]) -> None:
        """Write an export. `training` says what it learned from and how well."""
        parts: dict[str, list[Any]] = {}
        if not isinstance(self.network, LightEnergy):
            parts = {"tokenizer": [self.tokens.tokenizer], "backbone": [self.network.backbone.config]}
        if isinstance(self.network, BidirectionalEnergy):
            parts["backbone"].append(self.network.input.target.tokenizer)
        manifest = {"kind": self.kind, "energy": asdict(self.spec), "training": training}
        export.write_export(folder, manifest, self.network.state_dict(), energy_card(manifest), parts)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(EnergySpec, folder, manifest)
        device, trust_remote_code = pick_device(loading["device"]), loading["trust_remote_code"]
        network: EnergyNetwork
        if spec.network == "light":
            lm = load_lm(export.lm_of(spec, manifest), **loading)
            if lm.fingerprint != spec.fingerprint:
                raise UserError(
                    f"{folder} reads the states of {spec.lm} as it was in training ({spec.fingerprint}), but that name "
                    f"now holds another model ({lm.fingerprint}). Put the first one back, or train a new energy."
                )
            network, device = LightEnergy(lm), lm.device
        else:
            tokens = Tokens.load(str(folder.resolve() / "tokenizer"), trust_remote_code)
            home = str(folder.resolve() / "backbone")
            config = pretrained(AutoConfig, home, trust_remote_code)
            with BUILDING, no_init_weights():
                backbone = AutoModel.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
            if spec.network == "causal":
                network = CausalEnergy(backbone, tokens, spec.context_tokens, spec.every_prefix)
            else:
                encoder_tokens = Tokens.load(home, trust_remote_code)
                network = BidirectionalEnergy(backbone, tokens, spec.context_tokens, encoder_tokens, spec.every_prefix)
        export.load_weights(folder, network)
        return cls(network.to(device).eval(), spec)
