"""Time Control's experiments on an encoder: do its latents hold order, and does coherence notice a shuffle?"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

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

_GAPS = (1, 5, 10)  # How many sentences apart a pair is, as in the paper
_WORDS = 10_000  # The commonest, which the bag of words has
_SHUFFLES = 20
_DOCUMENTS_PLOTTED = 6
_TIE_DECIMALS = 9  # Scores that agree so far differ only by rounding.
_OBJECTIVES = {"bridge": "Brownian bridge", "motion": "Brownian motion", "implicit": "Implicit dynamics", "vae": "VAE"}

Features = Callable[[list[Featured]], Tensor]  # From documents to a row for each of their sentences


class _Splits(NamedTuple):
    """A probe's documents."""

    train: list[Featured]
    validation: list[Featured]
    test: list[Featured]


class _Probed(NamedTuple):
    """A row of the table of order: the features that are probed, and on which documents."""

    name: str
    features: Features
    splits: _Splits


def _lm_features(documents: list[Featured]) -> Tensor:
    return torch.cat([document.features for document in documents])


def _latents(encoder: Encoder, documents: list[Featured]) -> Tensor:
    return encoder.latents(_lm_features(documents))


def _sentences(documents: list[Featured]) -> list[str]:
    sentences = []
    for document in documents:
        sentences += document.outline.sentences
    return sentences


def _distinct_words(sentence: str) -> list[str]:
    """A sentence's words and marks of punctuation, each once."""
    return list(dict.fromkeys(re.findall(r"\w+|[^\w\s]", sentence.casefold())))


def _bag_of_words(training: list[Featured]) -> Features:
    """Sparse features, with a 1 for each common word of the training documents that a sentence holds."""
    counts = Counter[str]()
    for sentence in _sentences(training):
        counts.update(_distinct_words(sentence))
    column_of = {word: column for column, (word, _) in enumerate(counts.most_common(_WORDS))}

    def features(documents: list[Featured]) -> Tensor:
        sentences = _sentences(documents)
        cells = []
        for row, sentence in enumerate(sentences):
            cells += [(row, column_of[word]) for word in _distinct_words(sentence) if word in column_of]
        indices = torch.tensor(cells, dtype=torch.long).view(-1, 2).T
        shape = (len(sentences), len(column_of))
        return torch.sparse_coo_tensor(indices, torch.ones(len(cells)), shape, check_invariants=True).coalesce()

    return features


def _pooled(name: str, device: str | None) -> Features:
    """The mean-pooled states of another model, through the cache."""
    model = Embedder(name, device)
    key = ["pooled", weights_fingerprint(model.model.parameters())]
    store = FeatureStore(key, partial(each_once, model.pooled))

    def features(documents: list[Featured]) -> Tensor:
        piece = store.put(_sentences(documents))
        return torch.tensor(store.gather([(piece, slice(None))])[0])

    return features


def _untrained(encoder: Encoder, seed: int) -> Features:
    """The latents of a random MLP of the encoder's sizes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(integer(seed, "untrained"))
        network = EncoderNetwork(encoder.spec.width, encoder.spec.hidden_size, encoder.spec.latent_size)
    network.standardised = encoder.network.standardised
    return lambda documents: network(_lm_features(documents)).detach()


def _baselines(encoder: Encoder, splits: _Splits, protocol: EncoderProtocol, device: str | None) -> Iterator[_Probed]:
    """What encoders are compared with. A pooled model is loaded only when its turn comes."""
    yield _Probed("An untrained head", _untrained(encoder, protocol.seed), splits)
    yield _Probed("Bag of words", _bag_of_words(splits.train), splits)
    pooled_lm = f"Pooled {without_path(encoder.spec.lm)}"
    yield _Probed(pooled_lm, _lm_features, splits)

    # Other models' features are not cached yet, so they get fewer documents. The LM is probed on those too, to compare.
    fewer = _Splits(
        train=splits.train[: protocol.pooled_documents],
        validation=splits.validation[: protocol.pooled_documents // 4 + 1],
        test=splits.test,
    )
    if protocol.pooled and len(fewer.train) < len(splits.train):
        yield _Probed(pooled_lm, _lm_features, fewer)
    for name in protocol.pooled:
        yield _Probed(f"Pooled {without_path(name)}", _pooled(name, device), fewer)


def _order_row(probed: _Probed, kind: str) -> dict[str, Any]:
    """A probe's accuracy at each distance."""
    notice(f"Probing: {probed.name}")
    features_by_split = [probed.features(documents) for documents in probed.splits]
    training_features = features_by_split[0]
    size = training_features.shape[1]
    if not training_features.is_sparse:
        standardised = Standardised(size).fit(training_features)
        features_by_split = [standardised(features) for features in features_by_split]
    sentences_by_split = []
    for features, documents in zip(features_by_split, probed.splits, strict=True):
        sentences_by_split.append(Sentences(features, [len(document.outline) for document in documents]))
    train, validation, test = sentences_by_split

    row = {"features": probed.name, "size": size, "probe_documents": len(probed.splits.train)}
    for k in _GAPS:
        counts = probe(kind, train, validation, test, k)
        if counts:
            row.update(share(f"k={k}", counts))
    return row


def _coherence_measures(totals: Any) -> dict[str, Any]:
    documents, wins, real, shuffled = totals
    return {"real_preferred": wins / documents, "real": real / documents, "shuffled": shuffled / documents}


def _coherence_row(name: str, encoder: Encoder, documents: list[Featured], seed: int) -> dict[str, Any]:
    """How often documents are smoother than their shuffles, and the mean scores of both."""
    counts = []
    for document in documents:
        latents = encoder.latents(document.features)
        real = float(encoder.dynamics.jumps(latents).mean())
        scores = []
        for number in range(_SHUFFLES):
            order = permutation((seed, "shuffle", document.identity, number), len(document.outline))
            scores.append(encoder.dynamics.jumps(latents[order]).mean())
        shuffled = torch.stack(scores)
        # The score is blind to reversal, so a shuffle that gives the document or its reverse is a tie, and counts half.
        wins = ((shuffled - real).round(decimals=_TIE_DECIMALS).sign() + 1) / 2
        counts.append((document.identity, [1, float(wins.mean()), real, float(shuffled.mean())]))
    return {"encoder": name, **with_intervals(counts, _coherence_measures)}


def _read_split(encoder: Encoder, source: Source, split: Split, most: int) -> list[Featured]:
    """The split's first documents that are long enough."""

    def is_usable(document: Featured) -> bool:
        return source.holds(split, document.identity) and len(document.outline) >= MIN_SENTENCES

    featured = encoder.reader.read(source.given(split))  # In training's groups, whose features are cached
    documents = list(islice(filter(is_usable, featured), most))
    if not documents:
        raise source.lacks(split, f"document of {MIN_SENTENCES} {encoder.spec.unit}s")
    return documents


def _comparable_encoders(first: Encoder, request: Request) -> dict[str, Encoder]:
    """The request's encoders by the names of their rows. All must read the same features as the first."""
    encoders = {}
    for name, guide in request.compared(first).items():
        encoder = load_as(guide, Encoder, device=request.device, lm=request.lm)
        reads_alike = encoder.splitter == first.splitter and encoder.spec.max_tokens == first.spec.max_tokens
        if not reads_alike or difference(first.spec.fingerprint, encoder.spec.fingerprint):
            raise UserError(f"{name} reads other sentences or another LM's states. Evaluate it by itself.")
        encoders[f"{_OBJECTIVES[encoder.spec.objective]} ({name})"] = encoder
    return encoders


def evaluate_encoders(first: Encoder, request: Request) -> Report:
    """The report on an encoder, and on those that it is compared with."""
    protocol = request.protocol(EncoderProtocol, "compare", "lm")
    source = request.corpus(first)
    encoders = _comparable_encoders(first, request)
    splits = _Splits(
        train=_read_split(first, source, "train", protocol.probe_documents),
        validation=_read_split(first, source, "validation", protocol.probe_documents),
        test=_read_split(first, source, protocol.split, protocol.probe_documents),
    )

    rows = []
    for name, encoder in encoders.items():
        rows.append(_order_row(_Probed(name, partial(_latents, encoder), splits), protocol.probe))
    for baseline in _baselines(first, splits, protocol, request.device):
        rows.append(_order_row(baseline, protocol.probe))
    formats = {"features": "", "size": ",", "probe_documents": ","}
    for k in _GAPS:
        formats[f"k={k}"] = ".1%"
    note = f"How often a {protocol.probe} probe tells which of two sentences k apart came first. Chance is 50%."
    order = Table("Order", rows, formats, note)

    coherence = Table(
        "Coherence",
        [_coherence_row(name, encoder, splits.test, protocol.seed) for name, encoder in encoders.items()],
        {"encoder": "", "real_preferred": ".1%", "real": ".2f", "shuffled": ".2f"},
        f"How often a document scores lower than a shuffle of it, over {_SHUFFLES} shuffles, and the mean scores. The "
        "score is blind to reversal, and rewards repetition.",
    )
    paths = [first.latents(document.features) for document in splits.test[:_DOCUMENTS_PLOTTED]]
    plot = Plot("Latent trajectories", plots.trajectories(paths), "The first held-out documents, one in each colour.")
    facts = {"Corpus": without_path(source.name), "Documents": f"{len(splits.test)} of the {protocol.split} split"}
    return Report("Time Control: the encoder", facts, [order, coherence, plot])
