"""The perplexity of residual energy models and of their baselines, on the same held-out windows."""

import math
import os
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steerlet.console import progress
from steerlet.errors import UserError
from steerlet.evaluation import plots
from steerlet.evaluation.intervals import with_intervals
from steerlet.evaluation.report import Plot, Report, Table, Texts
from steerlet.evaluation.request import Request
from steerlet.evaluation.source import Source
from steerlet.generation.particles import effective_size
from steerlet.guide_base.saved import Guide, load_as, load_guide, manifest_of, trained_on
from steerlet.guides.energy import analyses
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.partition import bound_gain, log_mean_exp, too_few, upper_estimate
from steerlet.guides.energy.pools import Pools, Window, cached, choose_windows, token_log_probs
from steerlet.guides.energy.residual_lm import ResidualLM
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.lm.variants import in_precision
from steerlet.locations import without_path
from steerlet.models.settings import Sampling
from steerlet.storage import is_export

_LEAST_DOCUMENTS = 20  # Below this, a report warns that its intervals are rough.

Row = dict[str, Any]


@dataclass(frozen=True)
class ComparedModel:
    """A model in the table, and the optimiser steps that trained it, where its export says."""

    name: str
    model: Energy | ResidualLM | FrozenLM
    steps: int | None

    def description(self) -> Row:
        """The columns that say which model a row is of, and what it cost."""
        network = self.model.model if isinstance(self.model, FrozenLM) else self.model.network
        parameters = sum(parameter.numel() for parameter in network.parameters())
        return {"model": self.name, "steps": self.steps, "parameters": parameters}


@dataclass
class _Findings:
    """The rows of the two tables of perplexity, and the report's warnings."""

    headline: list[Row] = field(default_factory=list)
    estimates: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _window_nats(lm: FrozenLM, window: Window, residual: FrozenLM | None) -> float:
    """−log P(y | c) of the real continuation, under an LM or under its logits plus a residual LM's."""
    if residual is None:
        return -float(token_log_probs(lm, window, [window.real])[0].sum())
    context = window.context(lm.tokens)
    logits = lm.logits_before(context, window.real)
    logits = logits + residual.logits_before(residual.tokens.after_bos(context), window.real)
    targets = torch.tensor(window.real, device=lm.device)
    return float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))


def _nats(lm: FrozenLM, windows: list[Window], residual: FrozenLM | None = None) -> Tensor:
    """Each window's `_window_nats`, through the cache."""
    model_key = [lm.key, lm.precision, residual.fingerprint if residual else None]
    nats = []
    for window in windows:
        key = [model_key, window.context(lm.tokens), window.real]
        nats.append(cached(key, partial(_window_nats, lm, window, residual)))
    return torch.tensor(nats, dtype=torch.float64)


def _perplexity_and_gain(totals: Any) -> Row:
    """Perplexity is exp(nats / tokens), and the gain is 1 − perplexity / the base's perplexity."""
    tokens, nats, base_nats = totals
    return {"perplexity": np.exp(nats / tokens), "gain": -np.expm1((nats - base_nats) / tokens)}


def _measured(windows: list[Window], nats: Tensor, base_nats: Tensor) -> Row:
    """The columns of perplexity and gain, with intervals from resampling documents."""
    counts = []
    for window, window_nats, window_base_nats in zip(windows, nats.tolist(), base_nats.tolist(), strict=True):
        counts.append((window.document, [len(window.real), window_nats, window_base_nats]))
    return with_intervals(counts, _perplexity_and_gain)


def _has_perplexity(energy: Energy) -> bool:
    """Whether its negatives were plain samples. NCE learns the ratio to whatever drew them."""
    return energy.spec.negatives == asdict(Sampling())


class _Evaluation:
    """Measures the first entry, an energy, and sets the others beside it."""

    def __init__(
        self, entries: list[ComparedModel], protocol: EnergyProtocol, lm: FrozenLM | None, device: str | None
    ) -> None:
        self.entries = entries
        self.protocol = protocol
        self.device = device
        #: The LMs that are loaded, by their weights' fingerprint.
        self.lms = {lm.fingerprint["weights"]: lm} if lm else {}
        assert isinstance(entries[0].model, Energy)
        self.energy = entries[0].model
        self.pools = Pools(self._lm_of(self.energy), self.energy, protocol.seed)
        if lm and lm.fingerprint != self.pools.lm.fingerprint:
            raise UserError(f"this energy has a perplexity only with {self.energy.spec.lm}, not with {lm.name}.")
        for entry in entries[1:]:
            self._check_comparable(entry)

    def _check_comparable(self, entry: ComparedModel) -> None:
        model = entry.model
        tokens = model.second.tokens if isinstance(model, ResidualLM) else model.tokens
        if tokens.fingerprint != self.energy.tokens.fingerprint:
            raise UserError(f"{entry.name} has another tokenizer, so its perplexity does not compare.")
        if not _has_perplexity(self.energy) or (isinstance(model, Energy) and not _has_perplexity(model)):
            raise UserError("an energy trained against truncated samples has no perplexity. Evaluate it by itself.")
        if isinstance(model, Energy) and model.spec.continuation_tokens != self.energy.spec.continuation_tokens:
            raise UserError(f"{entry.name} was trained on continuations of another length. Evaluate it by itself.")

    def _lm_of(self, guide: Energy | ResidualLM) -> FrozenLM:
        """The LM that a guide was trained on, in the protocol's precision. Each is loaded once."""
        weights = guide.spec.fingerprint["weights"]
        precision = self.protocol.precision
        loaded = self.lms.get(weights, getattr(guide, "lm", None))
        self.lms[weights] = trained_on(guide.spec, guide.manifest, loaded, device=self.device, precision=precision)
        return in_precision(self.lms[weights], precision)

    def _scores(self, pools: Pools, windows: list[Window]) -> Tensor:
        """[windows, 1 + candidates], with the real continuation's score first."""
        rows = []
        with progress("Sampling and scoring", len(windows)) as advance:
            for window in windows:
                rows.append(pools.pool(window, self.protocol.candidates).scores)
                advance(1)
        return torch.stack(rows)

    def _measure_entries(self, windows: list[Window], findings: _Findings) -> None:
        """Add the rows of the base LM and of each entry."""
        precision = self.protocol.precision
        first_lm_nats = _nats(self.pools.lm, windows)
        base_row = {"model": without_path(self.pools.lm.name), "kind": "base LM"}
        base_row.update(_measured(windows, first_lm_nats, first_lm_nats))
        del base_row["gain"], base_row["gain_interval"]
        findings.headline.append(base_row)

        for entry in self.entries:
            model = entry.model
            if isinstance(model, Energy):
                self._measure_energy(entry, model, windows, findings)
                continue
            row = entry.description()
            if isinstance(model, FrozenLM):
                base_nats = first_lm_nats
                nats = _nats(in_precision(model, precision), windows)
                row["kind"] = "LM"
            else:
                lm = self._lm_of(model)
                base_nats = _nats(lm, windows)
                nats = _nats(lm, windows, in_precision(model.second, precision))
                row["over"] = without_path(lm.name)
                row["kind"] = "RALM"
            findings.headline.append(row | _measured(windows, nats, base_nats))

    def _measure_energy(self, entry: ComparedModel, energy: Energy, windows: list[Window], findings: _Findings) -> None:
        """Add an energy's bounds, and the paper's two estimates."""
        n = self.protocol.candidates
        block = self.protocol.block_tokens
        lm = self._lm_of(energy)
        base_nats = _nats(lm, windows)
        pools = Pools(lm, energy, self.protocol.seed)
        scores = self._scores(pools, windows)
        real = scores[:, 0]
        sampled = scores[:, 1:]

        kind = f"{energy.spec.network} energy"
        gains = {kind: bound_gain(real, sampled[:, : n - 1])}  # The real text takes one of the pool's n places.
        if block:
            block_gains = [pools.block_gain(window, n, block) for window in windows]
            gains[f"{kind}, blocks of {block}"] = torch.tensor(block_gains)
        for sampler, gain in gains.items():
            row = entry.description()
            row.update(over=without_path(lm.name), kind=sampler, candidates=n)
            findings.headline.append(row | _measured(windows, base_nats - gain, base_nats))

        # −log P_joint(y | c) = −log P(y | c) − s(c, y) + log Z(c) (Deng et al., ICLR 2020)
        effective_samples = float(effective_size(sampled).mean())
        for name, log_z in {"lower": log_mean_exp(sampled), "upper": upper_estimate(sampled)}.items():
            row = {"model": entry.name, "estimate": name, "effective_samples": effective_samples}
            findings.estimates.append(row | _measured(windows, base_nats - real + log_z, base_nats))
        if too_few(scores):
            findings.warnings.append(
                f"For {entry.name}, {n} samples are too few to estimate log Z, so both of the paper's estimates "
                "flatter the model. Publish the bound of the sampler that you use."
            )

    def _tables(self, findings: _Findings) -> list[Table]:
        measures = {"perplexity": ".2f", "gain": ".1%"}
        headline = Table(
            "Perplexity",
            findings.headline,
            {"model": "", "kind": "", "over": "", **measures, "parameters": ",", "steps": ",", "candidates": ","},
            "An energy's figure is the real-in-pool bound: the sampler with that many candidates is at least this "
            "good. Gain is the fall from the LM that a guide is over, or from the first LM.",
        )
        estimates = Table(
            "The paper's estimates",
            findings.estimates,
            {"model": "", "estimate": "", **measures, "effective_samples": ".1f"},
            "These are of the joint model with endless candidates, and hold only for large n.",
        )
        return [headline, estimates]

    def _against_n(self, windows: list[Window]) -> Plot:
        """The bound and the estimates for pools of 2, 4, 8 and so on, up to the protocol's size."""
        scores = self._scores(self.pools, windows)
        real = scores[:, 0]
        sampled = scores[:, 1:]
        base_nats = _nats(self.pools.lm, windows)
        tokens = sum(len(window.real) for window in windows)
        largest = self.protocol.candidates
        powers_of_two = [2**power for power in range(1, largest.bit_length())]
        sizes = sorted({largest, *powers_of_two})
        gains = {
            "Base LM": [torch.zeros_like(real) for _ in sizes],
            "Bound": [bound_gain(real, sampled[:, : n - 1]) for n in sizes],
            "Upper estimate": [real - upper_estimate(sampled[:, :n]) for n in sizes],
            "Lower estimate": [real - log_mean_exp(sampled[:, :n]) for n in sizes],
        }
        curves: dict[str, Any] = {}
        for name, gain_by_size in gains.items():
            perplexities = [math.exp((base_nats - gain).sum() / tokens) for gain in gain_by_size]
            curves[name] = (sizes, perplexities)
        note = "The estimates mean something only where they have stopped rising."
        return Plot("The estimates against n", plots.lines(curves, "n", "Perplexity", log_x=True), note)

    def run(self, windows: list[Window], source: Source) -> Report:
        protocol = self.protocol
        analysed = [window for window in windows if window.place < protocol.analysed_prefixes]
        closely_analysed = [window for window in windows if window.place < protocol.position_prefixes]
        findings = _Findings()
        parts: list[Table | Plot | Texts] = []
        if _has_perplexity(self.energy):
            self._measure_entries(windows, findings)
            parts += self._tables(findings)
            parts.append(self._against_n(windows))
            if analysed:
                parts += analyses.likelihoods(self.pools, analysed, protocol.candidates)
            if closely_analysed:
                parts += analyses.positions(self.pools, closely_analysed, protocol.position_candidates)
        else:
            findings.warnings.append(
                "This energy was trained against truncated or tempered samples, so it has no perplexity."
            )
        if analysed:
            parts += analyses.repetition(self.pools, analysed, protocol.candidates)
        if closely_analysed and protocol.block_tokens:
            parts.append(analyses.diversity(self.pools, closely_analysed, protocol.candidates, protocol.block_tokens))
        parts.append(analyses.accuracy(self.pools, windows, protocol.candidates))

        documents = len({window.document for window in windows})
        if documents < _LEAST_DOCUMENTS:
            findings.warnings.append(f"Intervals from under {_LEAST_DOCUMENTS} documents are rough. Raise --prefixes.")
        facts = {
            "Corpus": without_path(source.name),
            "Prefixes": f"{len(windows)}, from {documents} {protocol.split} documents",
            "Precision": protocol.precision,
            "Tokens in a continuation": self.energy.spec.continuation_tokens,
        }
        return Report("Residual energy", facts, parts, findings.warnings)


def _entry(name: str, model: Any, **loading: Any) -> ComparedModel:
    """The entry for an energy, a residual LM or an LM, which is either loaded already or named."""
    manifest = manifest_of(model) if isinstance(model, Guide) or is_export(model) else {}
    if not isinstance(model, Guide | FrozenLM):
        is_lm = manifest.get("kind", "language_model") == "language_model"
        model = load_lm(model, **loading) if is_lm else load_guide(model, **loading)
    if not isinstance(model, FrozenLM | ResidualLM):
        model = load_as(model, Energy)  # It refuses every other kind of guide.
    return ComparedModel(name, model, steps=manifest.get("training", {}).get("best_step"))


def evaluate_energy(energy: Energy, request: Request) -> Report | None:
    """An energy's report, on the first rank.

    Under torchrun each rank fills the cache for its share of the windows, and the first then reads them all.
    """
    protocol = request.protocol(EnergyProtocol, "compare", "lm")
    source = request.corpus(energy)
    loading: dict[str, Any] = {"device": request.device, "precision": protocol.precision}
    entries = [_entry(name, model, **loading) for name, model in request.compared(energy).items()]
    lm = request.lm
    if lm is not None and not isinstance(lm, FrozenLM):
        lm = load_lm(lm, **loading)
    evaluation = _Evaluation(entries, protocol, lm, request.device)
    windows = choose_windows(evaluation.energy, source, protocol)

    rank = int(os.environ.get("RANK", 0))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    share = windows[rank::ranks]
    if ranks > 1 and share:
        evaluation.run(share, source)
    if rank > 0:
        return None
    return evaluation.run(windows, source)
