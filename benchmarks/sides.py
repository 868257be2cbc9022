"""The two sides of each workload that writes text. A side is set up, and gives the work that is timed.

Every side writes all of its tokens: EOS ends nothing.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from plain_pplm import plain_pplm
from transformers import AutoModelForCausalLM

import steerlet
from steerlet.api import generator
from steerlet.generation.loop import decode
from steerlet.guide_base.output_shift import LowRank
from steerlet.guides.adapter import Adapter, AdapterSpec
from steerlet.guides.energy.guide import Energy, EnergySpec
from steerlet.guides.energy.networks import LightEnergy
from steerlet.guides.pplm.head import Attribute, AttributeSpec
from steerlet.guides.time_control.bridge import Dynamics
from steerlet.guides.time_control.decoder import Decoder, DecoderSpec
from steerlet.guides.time_control.encoder import Encoder, EncoderNetwork, EncoderSpec
from steerlet.guides.time_control.marks import Marks
from steerlet.guides.time_control.training_paths import TrainingPaths
from steerlet.guides.value.guide import Value, ValueSpec
from steerlet.guides.vector.guide import Directions, Vector, VectorSpec
from steerlet.guides.voice.output_layer import OutputVoice, OutputVoiceSpec
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import residual_maps, shape_of, stores_transposed
from steerlet.lm.variants import in_precision
from steerlet.models.settings import Precision, Sampling

# Given the number of new tokens. It may give the seconds that count, where those are not all, or a `Timing`.
Work = Callable[[int], object]


class Timing(NamedTuple):
    """Of work that another program did. `mib` is its peak memory, where that is known."""

    seconds: float
    mib: float | None


@dataclass(frozen=True)
class Bench:
    """`precision` and `compile` apply to our side of sampling and steering. `folder` is for a side's files."""

    name: str
    device: str
    folder: Path
    precision: Precision | None = None
    compile: bool = False

    def lm(self) -> FrozenLM:
        lm = in_precision(steerlet.load_lm(self.name, device=self.device), self.precision, self.compile)
        lm.stops = []
        return lm

    def stock(self) -> Any:
        model = AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype).to(self.device)
        model.generation_config.eos_token_id = None
        return model

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else torch.bfloat16


def _prefixes(count: int, length: int) -> torch.Tensor:
    return torch.randint(2, 200, (count, length), generator=torch.Generator().manual_seed(0))


def stock_samples(model: Any, given: torch.Tensor, samples: int, tokens: int, top_k: int = 0) -> torch.Tensor:
    options = {"do_sample": True, "top_k": top_k, "num_return_sequences": samples, "max_new_tokens": tokens}
    written = model.generate(given, attention_mask=torch.ones_like(given), **options)[:, given.shape[1] :]
    assert written.shape == (len(given) * samples, tokens)
    return written


def stock(bench: Bench, prefixes: int, length: int, samples: int, top_k: int) -> Work:
    model, given = bench.stock(), _prefixes(prefixes, length).to(bench.device)
    return lambda tokens: stock_samples(model, given, samples, tokens, top_k)


def negatives(bench: Bench) -> Work:
    lm, prefixes = bench.lm(), _prefixes(4, 120).tolist()
    keys = [[(row, sample) for sample in range(16)] for row in range(4)]
    return lambda tokens: decode(steerlet.Batch(lm, prefixes, keys, tokens), Sampling())


def _writing(prompts: list[str], **arguments: Any) -> Work:
    def write(tokens: int) -> None:
        samples = list(generator(max_new_tokens=tokens, progress=False, **arguments).generate(prompts))
        assert {len(sample.token_ids) for sample in samples} == {tokens}

    return write


def generate(bench: Bench, length: int, prompts: int = 1, **arguments: Any) -> Work:
    lm = bench.lm()
    return _writing([" the" * (length - len(lm.tokens.start))] * prompts, lm=lm, **arguments)


def with_head(bench: Bench) -> Work:
    lm = bench.lm()
    head = Attribute(torch.nn.Linear(lm.width, 2), AttributeSpec(lm.name, lm.fingerprint, ["a", "b"], lm.width, 64))
    return _writing([" the" * 4], lm=lm, attribute=(head, "a"), samples=10)


def with_value(bench: Bench, samples: int) -> Work:
    lm, rank = bench.lm(), 16
    spec = ValueSpec(lm.name, lm.fingerprint, lm.width, rank, "none", None, None)
    guide = Value(LowRank(*torch.randn(2, lm.width, rank) / lm.width), spec)
    return _writing([" the" * (120 - len(lm.tokens.start))], lm=lm, guides=guide, samples=samples)


def with_voice(bench: Bench, samples: int) -> Work:
    lm, rank = bench.lm(), 8
    spec = OutputVoiceSpec(lm.name, lm.fingerprint, lm.width, len(lm.output_layer.table), rank)
    guide = OutputVoice(LowRank(*torch.randn(2, lm.width, rank) / lm.width, torch.randn(spec.vocabulary) / 10), spec)
    return _writing([" the" * (120 - len(lm.tokens.start))], lm=lm, guides=guide, samples=samples)


def with_vector(bench: Bench, samples: int) -> Work:
    lm = bench.lm()
    spec = VectorSpec(lm.name, lm.fingerprint, lm.width, [len(lm.forward.layers) // 2], [], [])
    guide = Vector(Directions(*torch.randn(2, 1, 2, lm.width) / lm.width, torch.zeros(1, lm.width + 1)), spec)
    return _writing([" the" * (120 - len(lm.tokens.start))], lm=lm, guides=guide, samples=samples)


def with_adapter(bench: Bench, samples: int) -> Work:
    """Of rank 16, on the last maps of attention and of the MLP, in the upper half of the layers."""
    lm = bench.lm()
    layers = len(lm.forward.layers)
    modules = {}
    for index in range(layers // 2, layers):
        for name in residual_maps(lm.model, index):
            modules[name] = list(shape_of(lm.model.get_submodule(name)))
    spec = AdapterSpec(lm.name, lm.fingerprint, modules, 16, stores_transposed(lm.model), [])
    network = Adapter.build(spec).requires_grad_(False)
    for up in network.ups:
        up.normal_(std=1 / lm.width)
    guide = Adapter(network, spec)
    return _writing([" the" * (120 - len(lm.tokens.start))], lm=lm, guides=guide, samples=samples)


def one_at_a_time(bench: Bench) -> Work:
    """One sample of the plain PPLM, which only a CPU runs."""
    model, settings, bags = bench.stock().cpu().float(), steerlet.Pplm(stepsize=0.02), [(list(range(3, 43)), 1.0)]
    model.requires_grad_(False)
    return lambda tokens: plain_pplm(model, [0, 2, 2, 2, 2], tokens, settings, lambda p: int(p.multinomial(1)), bags)


def _energy(lm: FrozenLM) -> Energy:
    spec = EnergySpec("light", lm.name, lm.fingerprint, 120, 40, None, asdict(Sampling()))
    return Energy(LightEnergy(lm).to(lm.device), spec)


def resample(bench: Bench, candidates: int) -> Work:
    lm = bench.lm()
    return _writing([" the" * 8], lm=lm, energy=_energy(lm), candidates=candidates)


def score(bench: Bench, documents: int) -> Work:
    energy = _energy(bench.lm())
    return lambda tokens: steerlet.score(energy, [" the" * tokens] * documents, progress=False)


def planned(bench: Bench, has_plan: bool) -> Work:
    own, sections = bench.lm(), ["first", "second"]
    marks = Marks.added_to(own.model, own.tokens.tokenizer, sections)
    lm = in_precision(FrozenLM(own.model, marks.tokens, own.name), bench.precision, bench.compile)
    if not has_plan:
        lm.stops = []
        return _writing([""], lm=lm, samples=16)
    paths, sizes = list(torch.randn(64, 12, 16)), (lm.width, 128, 16)
    spec = EncoderSpec(lm.name, lm.fingerprint, "bridge", *sizes, "sentence", "en", 64)
    encoder = Encoder(EncoderNetwork(*sizes), Dynamics.of(paths), spec, lm)
    about = DecoderSpec(lm.name, lm.fingerprint, "bridge", 16, sections, "sentence", "en", 1.0, 512, 20.0)
    decoder = Decoder(lm, about, encoder)
    decoder.dynamics, decoder.paths = encoder.dynamics, TrainingPaths.of(paths)
    return _writing([""], plan=decoder, samples=16, force_length=True)
