"""Time Control's experiments on an encoder: do its latents hold order, and does coherence notice a shuffle?"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from steerlet.console import notice
from steerlet.data.settings import Split
from steerlet.errors import UserError
from steerlet.evaluation import plots
from steerlet.evaluation.intervals import share, with_intervals
from steerlet.evaluation.report import Plot, Report, Table
from steerlet.evaluation.request import Request
from steerlet.evaluation.source import Source
from steerlet.guide_base.saved import load_as
from steerlet.guides.standardised import Standardised
from steerlet.guides.time_control.encoder import MIN_SENTENCES, Encoder, EncoderNetwork
from steerlet.guides.time_control.probes import Sentences, probe
from steerlet.guides.time_control.sentence_features import Featured, each_once
from steerlet.guides.time_control.settings import EncoderProtocol
from steerlet.keys import integer, permutation
from steerlet.lm.identity import difference
from steerlet.locations import without_path
from steerlet.models.pretrained import weights_fingerprint
from steerlet.networks.feature_store import FeatureStore
from steerlet.networks.text_models import Embedder

_GAPS = (1, 5, 10)
_WORDS = 10_000
_SHUFFLES = 20
_PLOTTED = 6
_OBJECTIVES = {"bridge": "Brownian bridge", "motion": "Brownian motion", "implicit": "Implicit dynamics", "vae": "VAE"}

Splits = list[list[Featured]]  # The probe's training, validation and test documents
Features = Callable[[list[Featured]], Tensor]


def _own(documents: list[Featured]) -> Tensor:
    return torch.cat([document.features for document in documents])


def _sentences(documents: list[Featured]) -> list[str]:
    return [sentence for document in documents for sentence in document.outline.sentences]


def _bag_of_words(training: list[Featured]) -> Features:
    def words(sentence: str) -> list[str]:
        return list(dict.fromkeys(re.findall(r"\w+|[^\w\s]", sentence.casefold())))

    counts = Counter(word for sentence in _sentences(training) for word in words(sentence))
    columns = {word: column for column, (word, _) in enumerate(counts.most_common(_WORDS))}

    def features(documents: list[Featured]) -> Tensor:
        sentences = _sentences(documents)
        places = [(row, columns[word]) for row, one in enumerate(sentences) for word in words(one) if word in columns]
        indices, size = torch.tensor(places, dtype=torch.long).view(-1, 2).T, (len(sentences), len(columns))
        return torch.sparse_coo_tensor(indices, torch.ones(len(places)), size, check_invariants=True).coalesce()

    return features


def _pooled(name: str, device: str | None) -> Features:
    model = Embedder(name, device)
    key = ["pooled", weights_fingerprint(model.model.parameters())]
    store = FeatureStore(key, partial(each_once, model.pooled))
    return lambda documents: torch.tensor(store.gather([(store.put(_sentences(documents)), slice(None))])[0])


def _order_row(name: str, features: Features, splits: Splits, kind: str) -> dict[str, Any]:
    notice(f"Probing: {name}")
    found = [features(documents) for documents in splits]
    if not found[0].is_sparse:
        found = list(map(Standardised(found[0].shape[1]).fit(found[0]), found))
    train, validation, test = (
        Sentences(rows, [len(document.outline) for document in documents])
        for rows, documents in zip(found, splits, strict=True)
    )
    row = {"features": name, "size": found[0].shape[1], "probe_documents": len(splits[0])}
    for k in _GAPS:
        if counts := probe(kind, train, validation, test, k):
            row.update(share(f"k={k}", counts))
    return row


def _coherence_row(name: str, encoder: Encoder, documents: list[Featured], seed: int) -> dict[str, Any]:
    counts = []
    for document in documents:
        latents, count = encoder.latents(document.features), len(document.outline)
        real = float(encoder.dynamics.jumps(latents).mean())
        orders = (permutation((seed, "shuffle", document.identity, number), count) for number in range(_SHUFFLES))
        # The score is blind to reversal, so a shuffle that gives the document or its reverse is a tie, and counts half.
        shuffled = torch.stack([encoder.dynamics.jumps(latents[order]).mean() for order in orders])
        wins = ((shuffled - real).round(decimals=9).sign() + 1) / 2
        counts.append((document.identity, [1, float(wins.mean()), real, float(shuffled.mean())]))
    names = ("real_preferred", "real", "shuffled")
    return {"encoder": name, **with_intervals(counts, lambda sums: dict(zip(names, sums[1:] / sums[0], strict=True)))}


def _untrained(encoder: Encoder, seed: int) -> Features:
    with torch.random.fork_rng([]):
        torch.manual_seed(integer(seed, "untrained"))
        network = EncoderNetwork(encoder.spec.width, encoder.spec.hidden_size, encoder.spec.latent_size)
    network.standardised = encoder.network.standardised
    return lambda documents: network(_own(documents)).detach()


def _splits(encoder: Encoder, source: Source, protocol: EncoderProtocol) -> Splits:
    def read(split: Split) -> list[Featured]:
        featured = encoder.reader.read(source.given(split))  # In training's groups, whose features are cached
        found = (one for one in featured if source.holds(split, one.identity) and len(one.outline) >= MIN_SENTENCES)
        if documents := list(islice(found, protocol.probe_documents)):
            return documents
        raise source.lacks(split, f"document of {MIN_SENTENCES} {encoder.spec.unit}s")

    return [read(split) for split in ("train", "validation", protocol.split)]


def evaluate_encoders(first: Encoder, request: Request) -> Report:
    protocol, source, device = request.protocol(EncoderProtocol, "compare", "lm"), request.corpus(first), request.device
    encoders = {
        name: load_as(one, Encoder, device=device, lm=request.lm) for name, one in request.compared(first).items()
    }
    for name, other in encoders.items():
        reads_alike = all(getattr(other.spec, x) == getattr(first.spec, x) for x in ("unit", "language", "max_tokens"))
        if not reads_alike or difference(first.spec.fingerprint, other.spec.fingerprint):
            raise UserError(f"{name} reads other sentences or another LM's states. Evaluate it by itself.")
    splits = _splits(first, source, protocol)
    named = {f"{_OBJECTIVES[encoder.spec.objective]} ({name})": encoder for name, encoder in encoders.items()}

    def compared() -> Iterator[tuple[str, Features, Splits]]:
        for name, encoder in named.items():
            yield name, lambda documents, encoder=encoder: encoder.latents(_own(documents)), splits  # type: ignore[misc]
        yield "An untrained head", _untrained(first, protocol.seed), splits
        yield "Bag of words", _bag_of_words(splits[0]), splits
        own_lm = without_path(first.spec.lm)
        yield f"Pooled {own_lm}", _own, splits
        few = [splits[0][: protocol.pooled_documents], splits[1][: protocol.pooled_documents // 4 + 1], splits[2]]
        if protocol.pooled and len(few[0]) < len(splits[0]):
            yield f"Pooled {own_lm}", _own, few
        for name in protocol.pooled:
            yield f"Pooled {without_path(name)}", _pooled(name, device), few

    order = Table(
        "Order",
        [_order_row(*one, protocol.probe) for one in compared()],
        {"features": "", "size": ",", "probe_documents": ",", **{f"k={k}": ".1%" for k in _GAPS}},
        f"How often a {protocol.probe} probe tells which of two sentences k apart came first. Chance is 50%.",
    )
    coherence = Table(
        "Coherence",
        [_coherence_row(name, encoder, splits[2], protocol.seed) for name, encoder in named.items()],
        {"encoder": "", "real_preferred": ".1%", "real": ".2f", "shuffled": ".2f"},
        f"How often a document scores lower than a shuffle of it, over {_SHUFFLES} shuffles, and the mean scores. The "
        "score is blind to reversal, and rewards repetition.",
    )
    paths = [first.latents(document.features) for document in splits[2][:_PLOTTED]]
    plot = Plot("Latent trajectories", plots.trajectories(paths), "The first held-out documents, one in each colour.")
    facts = {"Corpus": without_path(source.name), "Documents": f"{len(splits[2])} of the {protocol.split} split"}
    return Report("Time Control: the encoder", facts, [order, coherence, plot])
