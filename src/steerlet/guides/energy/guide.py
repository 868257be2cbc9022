"""A residual energy as a guide: P_joint(y | c) ∝ P(y | c) · exp s(c, y), with s = −E.

P is the frozen LM, c a prefix and y its continuation (Deng et al., ICLR 2020, arXiv 2004.11714).
"""

import copy
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from steerlet.console import notice
from steerlet.data.documents import Document
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.exports import export
from steerlet.exports.cards import SCORE_COMMAND, card, generating
from steerlet.generation.contract import AS_AN_ENERGY
from steerlet.generation.options import Options
from steerlet.generation.prompts import Asked
from steerlet.guide_base.saved import Guide, trained_on
from steerlet.guide_base.score import EMPTY, Score
from steerlet.guides.energy.following import Follower
from steerlet.guides.energy.formatting import unformatted
from steerlet.guides.energy.lexical import LexicalEnergy
from steerlet.guides.energy.networks import BidirectionalEnergy, CausalEnergy, EnergyNetwork, LightEnergy
from steerlet.guides.energy.settings import EnergyProtocol, EnergySpec
from steerlet.guides.energy.windows import LaterWindow, is_conditional, prompt_and_response
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.identity import difference
from steerlet.lm.kernels import without_cudnn_attention
from steerlet.models.devices import pick_device
from steerlet.models.pretrained import BUILDING, pretrained
from steerlet.models.settings import Sampling
from steerlet.networks.lora import has_lora, merge_lora, without_base
from steerlet.replies.rollouts import Rollouts
from steerlet.tokenization.chat import Template
from steerlet.tokenization.tokens import Ids, Tokens

_ROWS_AT_ONCE = 32


def _empty_transformer(folder: Path, spec: EnergySpec, trust_remote_code: bool) -> CausalEnergy | BidirectionalEnergy:
    """The network of an export that holds a whole transformer, built from its config and still without weights."""
    tokens = Tokens.load(str(folder.resolve() / "tokenizer"), trust_remote_code)
    backbone_folder = str(folder.resolve() / "backbone")
    config = pretrained(AutoConfig, backbone_folder, trust_remote_code)
    with BUILDING, no_init_weights():
        backbone = AutoModel.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
    if spec.network == "causal":
        return CausalEnergy(backbone, tokens, spec.context_tokens, spec.every_prefix)
    encoder_tokens = Tokens.load(backbone_folder, trust_remote_code)
    return BidirectionalEnergy(backbone, tokens, spec.context_tokens, encoder_tokens, spec.every_prefix)


class Energy(Guide):
    """A trained energy. It scores the LM's candidates, and generation draws one with probability softmax(s)."""

    kind = "energy"
    title = "an energy"
    flag = "--energy"
    spec_type = EnergySpec
    evaluation_precision = EnergyProtocol.precision
    is_evaluated_on_ranks = True

    def __init__(self, network: EnergyNetwork, spec: EnergySpec) -> None:
        super().__init__(network, spec)
        self.tokens = network.tokens
        self.preferences = replace(
            AS_AN_ENERGY,
            new_tokens=spec.continuation_tokens,
            separator=spec.separator,
            sampling=Sampling(**spec.negatives) if spec.for_writing else None,  # type: ignore[arg-type]
            scores_prefixes=network.sums and not spec.for_writing,
            chat=spec.chat,
        )

    @property
    def lm(self) -> FrozenLM | None:
        """The LM that it was trained on, where the network holds it anyway."""
        return self.network.lm if isinstance(self.network, LightEnergy | LexicalEnergy) else None

    def attach(self, lm: FrozenLM, options: Options) -> None:
        """Warn of each way in which this use differs from training. An energy can score any LM's text."""
        if difference(self.spec.fingerprint, lm.fingerprint):
            notice(
                f"This energy was trained against {self.spec.lm}, and {lm.name} is another model. "
                "It scores the text all the same; one trained against this LM would do better."
            )
        sampling = asdict(options.sampling())
        if sampling != self.spec.negatives and not options.greedy:
            self._warn_of_sampler(sampling)
        size = self.spec.continuation_tokens
        if options.resample != "whole" and not self.spec.every_prefix and options.block_tokens % size:
            notice(f"This energy knows only whole continuations of {size} tokens. See --model.every_prefix.")

    def _warn_of_sampler(self, sampling: dict[str, float]) -> None:
        """Name the flags that would turn `sampling` into the sampler of the negatives."""
        flags = []
        for name, value in {"min_p": 0, **self.spec.negatives}.items():
            if sampling.get(name, 0) != value:
                flags.append(f"--{name} {value:g}")
        alternative = "" if self.spec.for_writing else ", or train one with --config energy_writing"
        notice(
            "This energy learned the faults of another sampler than the one in use, and may miss this one's. "
            f"Give {' '.join(flags)} to sample as its training did{alternative}."
        )

    def _shares_tokenizer(self, tokens: Tokens) -> bool:
        return tokens.fingerprint == self.tokens.fingerprint

    def _prefix(self, tokens: Tokens, prompt: Ids) -> Ids:
        """A prompt in the energy's tokens. Where it learned from chats, the conversation is in its LM's template."""
        if self.spec.chat and isinstance(prompt, Asked) and prompt.chat.turns:
            return Template(self.tokens, prompt.chat.variables).before_answer(prompt.chat.turns)
        if self._shares_tokenizer(tokens):
            return list(prompt)
        return self.tokens.encode([tokens.decode(prompt)])[0]

    def _retokenize(self, tokens: Tokens, ids: Ids, prompt: Ids) -> Ids:
        """A continuation of another tokenizer in the energy's tokens. It is never empty."""
        new_ids = self.tokens.continuations([tokens.decode(ids, prompt)])[0]
        has_ended = ids[-1] == tokens.eos or not new_ids
        if has_ended and self.tokens.eos is not None:
            return [*new_ids, self.tokens.eos]
        return new_ids if new_ids else [0]

    def follow(self, tokens: Tokens, prompt: Ids, rows: int) -> Follower | None:
        """A scorer of growing texts, where they come in the energy's own tokens."""
        if not self._shares_tokenizer(tokens):
            return None
        return Follower(self, self._prefix(tokens, prompt), rows)

    def _scores(self, prefixes: list[Ids], groups: list[list[Ids]]) -> Tensor:
        """s of continuations that fit one window, as [prefixes, continuations], on the CPU."""
        prefixes = [prefix[-self.spec.prefix_tokens :] for prefix in prefixes]
        if self.spec.for_writing:
            prefixes, groups = unformatted(self.tokens, prefixes, groups)
        prefixes_at_once = max(_ROWS_AT_ONCE // len(groups[0]), 1)
        scores = []
        with torch.no_grad(), without_cudnn_attention():
            for start in range(0, len(prefixes), prefixes_at_once):
                end = start + prefixes_at_once
                scores.append(self.network(prefixes[start:end], groups[start:end]))
        return torch.cat(scores).double().cpu()

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """s for each prompt's continuations, which are ids of `tokens`, as [prompts, continuations].

        s is a log-ratio, so a continuation longer than those of training is scored window by window, and they add.
        """
        groups = []
        for prompt, group in zip(prompts, continuations, strict=True):
            if not self._shares_tokenizer(tokens):
                group = [self._retokenize(tokens, ids, prompt) for ids in group]
            groups.append(group)
        prefixes = [self._prefix(tokens, prompt) for prompt in prompts]

        size = self.spec.continuation_tokens
        first_windows = []
        later_windows = []
        owners = []  # Each later window's place among the scores
        for row, group in enumerate(groups):
            first_windows.append([ids[:size] for ids in group])
            for column, ids in enumerate(map(self.tokens.through_eos, group)):
                for start in range(size, len(ids), size):
                    later_windows.append(LaterWindow(prefixes[row], ids, start))
                    owners.append((row, column))

        scores = self._scores(prefixes, first_windows)
        if later_windows:
            for owner, score in zip(owners, self.later_windows(later_windows), strict=True):
                scores[owner] += score
        return scores

    def weigh_prefixes(self, rollouts: Rollouts) -> Tensor | None:
        """s after each token, as [prompts, continuations, T], or None where one pass cannot give that."""
        network = self.network
        length = rollouts.tokens.shape[2]
        if not network.sums or isinstance(network, BidirectionalEnergy) or self.spec.for_writing:
            return None
        if not self._shares_tokenizer(rollouts.batch.lm.tokens) or length > self.spec.continuation_tokens:
            return None
        prefixes = [self._prefix(self.tokens, ids)[-self.spec.prefix_tokens :] for ids in rollouts.prompts]
        with torch.no_grad():
            running = network.running(prefixes, rollouts.texts)
        positions = torch.arange(length).clamp(max=running.shape[2] - 1)  # All the texts may have ended early.
        return running[..., positions]

    def later_windows(self, windows: list[LaterWindow]) -> Tensor:
        """s of each window. Equal ones are scored once."""
        size = self.spec.continuation_tokens
        row_of: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
        prefixes: list[Ids] = []
        blocks = []
        rows = []
        for prompt, ids, start in windows:
            prefix = (prompt + ids[:start])[-self.spec.prefix_tokens :]
            block = ids[start : start + size]
            key = (tuple(prefix), tuple(block))
            if key not in row_of:
                row_of[key] = len(prefixes)
                prefixes.append(prefix)
                blocks.append(block)
            rows.append(row_of[key])
        scores = self._scores(prefixes, [[block] for block in blocks])[:, 0]
        weights = torch.tensor([self._block_weight(block) for block in blocks])
        return (scores * weights)[rows]

    def _block_weight(self, block: Ids) -> float:
        """A block that is cut short counts by its length, unless the network sums over tokens, and so has done that."""
        if self.network.sums or block[-1] == self.tokens.eos:
            return 1
        return len(block) / self.spec.continuation_tokens

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """Each document's score. A conditional energy scores a row's response, given its prompt."""
        scores = self.score_texts([document.text if document.text.strip() else "" for document in documents])
        for row, document in enumerate(documents):
            if self.spec.separator and is_conditional(document):
                prompt, response = prompt_and_response(self.tokens, document, self.spec.chat)
                scores[row] = float(self.weigh(self.tokens, [prompt], [[response]]))
        return [EMPTY if score is None else Score(score) for score in scores]

    def score_texts(self, texts: Sequence[str]) -> list[float | None]:
        """The mean s of each text's windows, which are cut from its end. A text of no tokens has none."""
        size = self.spec.continuation_tokens
        stride = self.spec.prefix_tokens + size
        owners = []  # Each window's text
        prefixes = []
        continuations = []
        for owner, ids in enumerate(self.tokens.encode(texts)):
            for end in range(len(ids), 0, -stride):
                has_prefix = end > size
                if has_prefix or end == len(ids):  # A window with no prefix counts only if it is the whole text.
                    middle = max(end - size, 0)
                    owners.append(owner)
                    prefixes.append(ids[max(end - stride, 0) : middle])
                    continuations.append([ids[middle:end]])

        by_text: list[list[float]] = [[] for _ in texts]
        if owners:
            for owner, score in zip(owners, self._scores(prefixes, continuations)[:, 0].tolist(), strict=True):
                by_text[owner].append(score)
        return [sum(scores) / len(scores) if scores else None for scores in by_text]

    def evaluate(self, request: Request) -> Report | None:
        from steerlet.guides.energy.perplexity import evaluate_energy  # That imports this module.

        return evaluate_energy(self, request)

    def card(self, manifest: dict[str, Any]) -> str:
        spec = manifest["energy"]
        about = (
            f"This {spec['network']} network tells real text from an LM's samples. Resampling the LM's continuations "
            "by its score makes them read more like the corpus. A high score does not mean true, and it is no general "
            "detector of machine-written text."
        )
        facts = {
            "Windows": f"{spec['prefix_tokens']} tokens of prefix, {spec['continuation_tokens']} of continuation",
            "Negatives": ", ".join(f"{name} {value}" for name, value in spec["negatives"].items()),
        }
        return card(manifest, "A residual energy", about, facts, [generating("--energy THIS_FOLDER"), SCORE_COMMAND])

    def save(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        network = self.network
        if isinstance(network, BidirectionalEnergy) and has_lora(network.backbone):
            # Its export needs no other model. In the copy, the merged backbone takes the adapted one's place.
            in_the_copy = {id(network.backbone): merge_lora(network.backbone), id(self.tokens): self.tokens}
            network = copy.deepcopy(network, in_the_copy).cpu()

        subfolders: dict[str, list[Any]] = {}
        if isinstance(network, BidirectionalEnergy | CausalEnergy) and not self.spec.lora_rank:
            subfolders["tokenizer"] = [self.tokens.tokenizer]
            subfolders["backbone"] = [network.backbone.config]
        if isinstance(network, BidirectionalEnergy):
            subfolders["backbone"].append(network.input.target.tokenizer)
        manifest = self.describe(training or {})
        weights = without_base(network, "backbone.") if self.spec.lora_rank else network.state_dict()
        export.write_export(Path(folder), manifest, weights, self.card(manifest), subfolders)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        device = pick_device(loading.get("device"))
        network: EnergyNetwork
        if spec.network in ("light", "lexical"):
            lm = trained_on(spec, manifest, **loading)
            network = LightEnergy(lm) if spec.network == "light" else LexicalEnergy(lm, spec.continuation_tokens)
            export.load_weights(folder, network)
            network.to(lm.device)
        elif spec.lora_rank:
            lm = trained_on(spec, manifest, **loading)
            network = CausalEnergy.on_lm(lm, spec.lora_rank, spec.context_tokens, spec.every_prefix)
            export.load_weights(folder, network, only=without_base(network, "backbone."))
        else:
            network = _empty_transformer(folder, spec, loading.get("trust_remote_code", False))
            export.load_weights(folder, network)
            network.to(device)
        return cls(network.eval(), spec)
