"""A residual energy as a guide: P_joint(y | c) ∝ P(y | c) · exp s(c, y), with s = −E."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from steerlet.console import notice
from steerlet.data.documents import Document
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
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.guides.energy.windows import prompt_and_response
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
    chat: bool = False  # Its prompts were in the LM's template.
    for_writing: bool = False  # It reads normalised text, and asks for the sampler of its negatives.
    lora_rank: int = 0  # Of a causal energy that is an adapter on its LM, whose weights the export then lacks


class Energy(Guide):
    kind, title, flag, spec_type = "energy", "an energy", "--energy", EnergySpec
    evaluation_precision = EnergyProtocol.precision
    is_evaluated_on_ranks = True

    def __init__(self, network: EnergyNetwork, spec: EnergySpec) -> None:
        super().__init__(network, spec)
        self.tokens = network.tokens
        task: dict[str, Any] = {"new_tokens": spec.continuation_tokens, "separator": spec.separator}
        task.update({"sampling": Sampling(**spec.negatives)} if spec.for_writing else {})  # type: ignore[arg-type]
        self.preferences = replace(
            AS_AN_ENERGY, **task, scores_prefixes=network.sums and not spec.for_writing, chat=spec.chat
        )

    @property
    def lm(self) -> FrozenLM | None:
        """The LM that it was trained on, where the network holds it anyway."""
        return self.network.lm if isinstance(self.network, LightEnergy | LexicalEnergy) else None

    def attach(self, lm: FrozenLM, options: Options) -> None:
        size = self.spec.continuation_tokens
        if difference(self.spec.fingerprint, lm.fingerprint):
            notice(
                f"This energy was trained against {self.spec.lm}, and {lm.name} is another model. "
                "It scores the text all the same; one trained against this LM would do better."
            )
        if (sampling := asdict(options.sampling())) != self.spec.negatives and not options.greedy:
            flags = " ".join(
                f"--{name} {value:g}"
                for name, value in {"min_p": 0, **self.spec.negatives}.items()
                if sampling.get(name, 0) != value
            )
            other = "" if self.spec.for_writing else ", or train one with --config energy_writing"
            notice(
                "This energy learned the faults of another sampler than the one in use, and may miss this one's. "
                f"Give {flags} to sample as its training did{other}."
            )
        if options.resample != "whole" and not self.spec.every_prefix and options.block_tokens % size:
            notice(f"This energy knows only whole continuations of {size} tokens. See --model.every_prefix.")

    def _prefix(self, tokens: Tokens, prompt: Ids) -> Ids:
        """In its own tokens. Where it learned from chats, that is the conversation in its own LM's template."""
        if self.spec.chat and isinstance(prompt, Asked) and prompt.chat.turns:
            return Template(self.tokens, prompt.chat.variables).before_answer(prompt.chat.turns)
        is_own = tokens.fingerprint == self.tokens.fingerprint
        return list(prompt) if is_own else self.tokens.encode([tokens.decode(prompt)])[0]

    def follow(self, tokens: Tokens, prompt: Ids, rows: int) -> Follower | None:
        is_own = tokens.fingerprint == self.tokens.fingerprint
        return Follower(self, self._prefix(tokens, prompt), rows) if is_own else None

    def _scores(self, prefixes: list[Ids], groups: list[list[Ids]]) -> Tensor:
        prefixes = [prefix[-self.spec.prefix_tokens :] for prefix in prefixes]
        if self.spec.for_writing:
            prefixes, groups = unformatted(self.tokens, prefixes, groups)
        step = max(_ROWS_AT_ONCE // len(groups[0]), 1)
        with torch.no_grad(), without_cudnn_attention():
            parts = [self.network(prefixes[i : i + step], groups[i : i + step]) for i in range(0, len(prefixes), step)]
        return torch.cat(parts).double().cpu()

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """s for each prompt's continuations, which are ids of `tokens`.

        s is a log-ratio, so a continuation longer than those of training is scored block by block and the blocks add.
        A short last block counts by its length, unless the network sums over tokens, and so has done that.
        """
        if tokens.fingerprint != self.tokens.fingerprint:
            continuations = [
                [self._retokenize(tokens, ids, prompt) for ids in group]
                for prompt, group in zip(prompts, continuations, strict=True)
            ]
        prompts = [self._prefix(tokens, prompt) for prompt in prompts]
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

    def weigh_prefixes(self, rollouts: Rollouts) -> Tensor | None:
        length, network = rollouts.tokens.shape[2], self.network
        is_one_window = rollouts.batch.lm.tokens.fingerprint == self.tokens.fingerprint
        is_one_window &= length <= self.spec.continuation_tokens
        if not (is_one_window and network.sums) or isinstance(network, BidirectionalEnergy) or self.spec.for_writing:
            return None
        with torch.no_grad():
            prefixes = [self._prefix(self.tokens, ids)[-self.spec.prefix_tokens :] for ids in rollouts.prompts]
            running = network.running(prefixes, rollouts.texts)
        return running[..., torch.arange(length).clamp(max=running.shape[2] - 1)]

    def later_windows(self, windows: list[tuple[Ids, Ids, int]]) -> Tensor:
        """s of the block from `start` on, for each (prompt, continuation, start). Equal ones are scored once."""
        size = self.spec.continuation_tokens
        pairs = [
            (tuple((prompt + ids[:start])[-self.spec.prefix_tokens :]), tuple(ids[start : start + size]))
            for prompt, ids, start in windows
        ]
        places = {pair: place for place, pair in enumerate(dict.fromkeys(pairs))}
        scores = self._scores([list(before) for before, _ in places], [[list(block)] for _, block in places])[:, 0]
        shares = [1 if self.network.sums or b[-1] == self.tokens.eos else len(b) / size for _, b in places]
        return (scores * torch.tensor(shares))[[places[pair] for pair in pairs]]

    def _retokenize(self, tokens: Tokens, ids: Ids, prompt: Ids) -> Ids:
        own = self.tokens.continuations([tokens.decode(ids, prompt)])[0]
        has_ended = ids[-1] == tokens.eos or not own
        return [*own, self.tokens.eos] if has_ended and self.tokens.eos is not None else own or [0]

    def score_documents(self, documents: Sequence[Document]) -> list[Score]:
        """A conditional energy scores a row's response, given its prompt."""
        scores = self.score_texts([document.text if document.text.strip() else "" for document in documents])
        for row, document in enumerate(documents):
            if self.spec.separator and (pair := prompt_and_response(self.tokens, document, self.spec.chat)):
                scores[row] = float(self.weigh(self.tokens, [pair[0]], [[pair[1]]]))
        return [EMPTY if score is None else Score(score) for score in scores]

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

    def evaluate(self, request: Any) -> Any:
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

    def save(self, folder: Any, training: dict[str, Any] | None = None) -> None:
        network, parts = self.network, dict[str, list[Any]]()
        if isinstance(network, BidirectionalEnergy) and has_lora(network.backbone):
            # Its export needs no other model. In the copy, the merged backbone takes the adapted one's place.
            in_the_copy = {id(network.backbone): merge_lora(network.backbone), id(self.tokens): self.tokens}
            network = copy.deepcopy(network, in_the_copy).cpu()
        if isinstance(network, BidirectionalEnergy | CausalEnergy) and not self.spec.lora_rank:
            parts = {"tokenizer": [self.tokens.tokenizer], "backbone": [network.backbone.config]}
        if isinstance(network, BidirectionalEnergy):
            parts["backbone"].append(network.input.target.tokenizer)
        manifest = self.describe(training or {})
        weights = without_base(network, "backbone.") if self.spec.lora_rank else network.state_dict()
        export.write_export(Path(folder), manifest, weights, self.card(manifest), parts)

    @classmethod
    def load(cls, folder: Path, manifest: dict[str, Any], **loading: Any) -> Self:
        spec = cls.read_spec(folder, manifest)
        device, trust_remote_code = pick_device(loading.get("device")), loading.get("trust_remote_code", False)
        network: EnergyNetwork
        if spec.network in ("light", "lexical"):
            lm = trained_on(spec, manifest, **loading)
            network = LightEnergy(lm) if spec.network == "light" else LexicalEnergy(lm, spec.continuation_tokens)
            device = lm.device
        elif spec.lora_rank:
            lm = trained_on(spec, manifest, **loading)
            network = CausalEnergy.on_lm(lm, spec.lora_rank, spec.context_tokens, spec.every_prefix)
            export.load_weights(folder, network, only=without_base(network, "backbone."))
            return cls(network.eval(), spec)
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
