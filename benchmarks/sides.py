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
PROMPT_TOKENS = 120


class Timing(NamedTuple):
    """How long some work took, and its process's peak memory, where that is known."""

    seconds: float
    mib: float | None


@dataclass(frozen=True)
class Bench:
    """What a side runs on.

    Attributes:
        name: The model's.
        folder: For a side's files.
        precision, compile: They apply to our side of sampling and steering.
    """

    name: str
    device: str
    folder: Path
    precision: Precision | None = None
    compile: bool = False

    def lm(self) -> FrozenLM:
        """The model as steerlet runs it."""
        lm = in_precision(steerlet.load_lm(self.name, device=self.device), self.precision, self.compile)
        lm.stops = []
        return lm

    def stock(self) -> Any:
        """The model as `transformers` runs it."""
        model = AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype).to(self.device)
        model.generation_config.eos_token_id = None
        return model

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else torch.bfloat16


def _prefixes(count: int, length: int) -> torch.Tensor:
    return torch.randint(2, 200, (count, length), generator=torch.Generator().manual_seed(0))


def stock_samples(model: Any, prompts: torch.Tensor, samples: int, tokens: int, top_k: int = 0) -> torch.Tensor:
    """The new tokens of `transformers.generate`, [prompts · samples, tokens]."""
    options = {"do_sample": True, "top_k": top_k, "num_return_sequences": samples, "max_new_tokens": tokens}
    texts = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    written = texts[:, prompts.shape[1] :]
    assert written.shape == (len(prompts) * samples, tokens)
    return written


def stock(bench: Bench, prefixes: int, length: int, samples: int, top_k: int) -> Work:
    model = bench.stock()
    prompts = _prefixes(prefixes, length).to(bench.device)
    return lambda tokens: stock_samples(model, prompts, samples, tokens, top_k)


def negatives(bench: Bench) -> Work:
    """16 samples for each of 4 prefixes, as an energy's training draws them."""
    lm = bench.lm()
    prefixes = _prefixes(4, PROMPT_TOKENS).tolist()
    keys = []
    for row in range(4):
        keys.append([(row, sample) for sample in range(16)])
    return lambda tokens: decode(steerlet.Batch(lm, prefixes, keys, tokens), Sampling())


def _writing(prompts: list[str], **arguments: Any) -> Work:
    """`generate`, with these arguments."""

    def write(tokens: int) -> None:
        samples = list(generator(max_new_tokens=tokens, progress=False, **arguments).generate(prompts))
        assert {len(sample.token_ids) for sample in samples} == {tokens}

    return write


def _prompt(lm: FrozenLM, length: int = PROMPT_TOKENS) -> str:
    """A text that the LM reads as so many tokens."""
    return " the" * (length - len(lm.tokens.start))


def generate(bench: Bench, length: int, prompts: int = 1, **arguments: Any) -> Work:
    lm = bench.lm()
    return _writing([_prompt(lm, length)] * prompts, lm=lm, **arguments)


def with_head(bench: Bench) -> Work:
    lm = bench.lm()
    head = Attribute(torch.nn.Linear(lm.width, 2), AttributeSpec(lm.name, lm.fingerprint, ["a", "b"], lm.width, 64))
    return _writing([" the" * 4], lm=lm, attribute=(head, "a"), samples=10)


def with_value(bench: Bench, samples: int) -> Work:
    lm = bench.lm()
    rank = 16
    spec = ValueSpec(lm.name, lm.fingerprint, lm.width, rank, "none", None, None)
    guide = Value(LowRank(*torch.randn(2, lm.width, rank) / lm.width), spec)
    return _writing([_prompt(lm)], lm=lm, guides=guide, samples=samples)


def with_voice(bench: Bench, samples: int) -> Work:
    lm = bench.lm()
    rank = 8
    spec = OutputVoiceSpec(lm.name, lm.fingerprint, lm.width, len(lm.output_layer.table), rank)
    guide = OutputVoice(LowRank(*torch.randn(2, lm.width, rank) / lm.width, torch.randn(spec.vocabulary) / 10), spec)
    return _writing([_prompt(lm)], lm=lm, guides=guide, samples=samples)


def with_vector(bench: Bench, samples: int) -> Work:
    lm = bench.lm()
    spec = VectorSpec(lm.name, lm.fingerprint, lm.width, [len(lm.forward.layers) // 2], [], [])
    guide = Vector(Directions(*torch.randn(2, 1, 2, lm.width) / lm.width, torch.zeros(1, lm.width + 1)), spec)
    return _writing([_prompt(lm)], lm=lm, guides=guide, samples=samples)


def with_adapter(bench: Bench, samples: int) -> Work:
    """An adapter of rank 16, on the last maps of attention and of the MLP, in the upper half of the layers."""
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
    return _writing([_prompt(lm)], lm=lm, guides=guide, samples=samples)


def one_at_a_time(bench: Bench) -> Work:
    """One sample of the plain PPLM, which only a CPU runs."""
    model = bench.stock().cpu().float().requires_grad_(False)
    settings = steerlet.Pplm(stepsize=0.02)
    bags = [(list(range(3, 43)), 1.0)]

    def draw(probabilities: torch.Tensor) -> int:
        return int(probabilities.multinomial(1))

    return lambda tokens: plain_pplm(model, [0, 2, 2, 2, 2], tokens, settings, draw, bags)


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
    """16 texts that follow a Time Control plan, or as many with none."""
    base = bench.lm()
    sections = ["first", "second"]
    marks = Marks.added_to(base.model, base.tokens.tokenizer, sections)
    lm = in_precision(FrozenLM(base.model, marks.tokens, base.name), bench.precision, bench.compile)
    if not has_plan:
        lm.stops = []
        return _writing([""], lm=lm, samples=16)
    paths = list(torch.randn(64, 12, 16))  # Each is [sentences, latent size].
    sizes = (lm.width, 128, 16)
    spec = EncoderSpec(lm.name, lm.fingerprint, "bridge", *sizes, "sentence", "en", 64)
    encoder = Encoder(EncoderNetwork(*sizes), Dynamics.of(paths), spec, lm)
    decoder_spec = DecoderSpec(lm.name, lm.fingerprint, "bridge", 16, sections, "sentence", "en", 1.0, 512, 20.0)
    decoder = Decoder(lm, decoder_spec, encoder)
    decoder.dynamics = encoder.dynamics
    decoder.paths = TrainingPaths.of(paths)
    return _writing([""], plan=decoder, samples=16, force_length=True)
