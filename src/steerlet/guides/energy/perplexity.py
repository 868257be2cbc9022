"""The perplexity of residual energy models and of their baselines, on the same held-out windows."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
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

_LEAST_DOCUMENTS = 20


@dataclass(frozen=True)
class Entry:
    """A model in the table, and the optimiser steps that trained it, where its export says."""

    name: str
    model: Energy | ResidualLM | FrozenLM
    steps: int | None


def _nats(lm: FrozenLM, windows: list[Window], residual: FrozenLM | None = None) -> Tensor:
    def own(window: Window) -> float:
        if residual is None:
            return -float(token_log_probs(lm, window, [window.real])[0].sum())
        context, real = window.context(lm.tokens), window.real
        logits = lm.logits_before(context, real) + residual.logits_before(residual.tokens.after_bos(context), real)
        return float(torch.nn.functional.cross_entropy(logits, torch.tensor(real, device=lm.device), reduction="sum"))

    key = [lm.key, lm.precision, residual and residual.fingerprint]
    values = [cached([key, w.context(lm.tokens), w.real], lambda w=w: own(w)) for w in windows]  # type: ignore[misc]
    return torch.tensor(values, dtype=torch.float64)


def _measured(windows: list[Window], nats: Tensor, base: Tensor) -> dict[str, Any]:
    counts = ((w.document, [len(w.real), a, b]) for w, a, b in zip(windows, nats.tolist(), base.tolist(), strict=True))
    return with_intervals(
        counts, lambda sums: {"perplexity": np.exp(sums[1] / sums[0]), "gain": -np.expm1((sums[1] - sums[2]) / sums[0])}
    )


def _lm_in(model: ResidualLM | FrozenLM) -> FrozenLM:
    return model.second if isinstance(model, ResidualLM) else model


class _Evaluation:
    def __init__(self, entries: list[Entry], protocol: EnergyProtocol, lm: FrozenLM | None, device: str | None) -> None:
        self.entries, self.protocol, self.device = entries, protocol, device
        self.lms = {lm.fingerprint["weights"]: lm} if lm else {}
        assert isinstance(entries[0].model, Energy)
        self.energy = entries[0].model
        self.pools = Pools(self._lm_of(self.energy), self.energy, protocol.seed)
        self.has_perplexity = self.energy.spec.negatives == asdict(Sampling())
        if lm and lm.fingerprint != self.pools.lm.fingerprint:
            raise UserError(f"this energy has a perplexity only with {self.energy.spec.lm}, not with {lm.name}.")
        for entry in entries[1:]:
            model = entry.model
            tokens = (model if isinstance(model, Energy) else _lm_in(model)).tokens
            if tokens.fingerprint != self.energy.tokens.fingerprint:
                raise UserError(f"{entry.name} has another tokenizer, so its perplexity does not compare.")
            if not self.has_perplexity or (isinstance(model, Energy) and model.spec.negatives != asdict(Sampling())):
                raise UserError("an energy trained against truncated samples has no perplexity. Evaluate it by itself.")
            if isinstance(model, Energy) and model.spec.continuation_tokens != self.energy.spec.continuation_tokens:
                raise UserError(f"{entry.name} was trained on continuations of another length. Evaluate it by itself.")

    def _lm_of(self, guide: Energy | ResidualLM) -> FrozenLM:
        wanted, precision = guide.spec.fingerprint["weights"], self.protocol.precision
        own = self.lms.get(wanted) or getattr(guide, "lm", None)
        self.lms[wanted] = trained_on(guide.spec, guide.manifest, own, device=self.device, precision=precision)
        return in_precision(self.lms[wanted], precision)

    def _scores(self, pools: Pools, windows: list[Window]) -> Tensor:
        rows = []
        with progress("Sampling and scoring", len(windows)) as advance:
            for window in windows:
                rows.append(pools.pool(window, self.protocol.candidates)[1])
                advance(1)
        return torch.stack(rows)

    def _rows(self, windows: list[Window], warnings: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        n, block, first = self.protocol.candidates, self.protocol.block_tokens, _nats(self.pools.lm, windows)
        own = {name: value for name, value in _measured(windows, first, first).items() if "gain" not in name}
        yield "headline", {"model": without_path(self.pools.lm.name), "kind": "base LM", **own}
        for entry in self.entries:
            model = entry.model
            weights = model.model if isinstance(model, FrozenLM) else model.network
            row = {
                "model": entry.name,
                "steps": entry.steps,
                "parameters": sum(p.numel() for p in weights.parameters()),
            }
            if isinstance(model, FrozenLM):
                nats = _nats(in_precision(model, self.protocol.precision), windows)
                yield "headline", {**row, "kind": "LM", **_measured(windows, nats, first)}
                continue
            lm = self._lm_of(model)
            base = _nats(lm, windows)
            row["over"] = without_path(lm.name)
            if isinstance(model, ResidualLM):
                nats = _nats(lm, windows, in_precision(model.second, self.protocol.precision))
                yield "headline", {**row, "kind": "RALM", **_measured(windows, nats, base)}
                continue
            pools, kind = Pools(lm, model, self.protocol.seed), f"{model.spec.network} energy"
            scores = self._scores(pools, windows)
            real, sampled = scores[:, 0], scores[:, 1:]
            bound = base - bound_gain(real, sampled[:, : n - 1])
            yield "headline", {**row, "kind": kind, "candidates": n, **_measured(windows, bound, base)}
            if block:
                blocks = base - torch.tensor([pools.block_gain(window, n, block) for window in windows])
                measured = _measured(windows, blocks, base)
                yield "headline", {**row, "kind": f"{kind}, blocks of {block}", "candidates": n, **measured}
            for name, log_z in {"lower": log_mean_exp(sampled), "upper": upper_estimate(sampled)}.items():
                told = {
                    "model": entry.name,
                    "estimate": name,
                    "effective_samples": float(effective_size(sampled).mean()),
                }
                yield "paper", {**told, **_measured(windows, base - real + log_z, base)}
            if too_few(scores):
                warnings.append(
                    f"For {entry.name}, {n} samples are too few to estimate log Z, so both of the paper's estimates "
                    "flatter the model. Publish the bound of the sampler that you use."
                )

    def _against_n(self, windows: list[Window]) -> Plot:
        scores, base = self._scores(self.pools, windows), _nats(self.pools.lm, windows)
        real, tokens, most = scores[:, 0], sum(len(window.real) for window in windows), self.protocol.candidates
        sizes = sorted({most, *(2**power for power in range(1, most.bit_length()))})
        gains = {
            "Base LM": [real * 0 for _ in sizes],
            "Bound": [bound_gain(real, scores[:, 1:n]) for n in sizes],
            "Upper estimate": [real - upper_estimate(scores[:, 1 : n + 1]) for n in sizes],
            "Lower estimate": [real - log_mean_exp(scores[:, 1 : n + 1]) for n in sizes],
        }
        curves: Any = {k: (sizes, [math.exp((base - gain).sum() / tokens) for gain in own]) for k, own in gains.items()}
        note = "The estimates mean something only where they have stopped rising."
        return Plot("The estimates against n", plots.lines(curves, "n", "Perplexity", log_x=True), note)

    def run(self, windows: list[Window], source: Source) -> Report:
        p, warnings = self.protocol, list[str]()
        parts: list[Table | Plot | Texts] = []
        analysed = [window for window in windows if window.place < p.analysed_prefixes]
        closely = [window for window in windows if window.place < p.position_prefixes]
        if self.has_perplexity:
            rows, measures = list(self._rows(windows, warnings)), {"perplexity": ".2f", "gain": ".1%"}
            costs = {"parameters": ",", "steps": ",", "candidates": ","}
            headline = Table(
                "Perplexity",
                [row for table, row in rows if table == "headline"],
                {"model": "", "kind": "", "over": "", **measures, **costs},
                "An energy's figure is the real-in-pool bound: the sampler with that many candidates is at least this "
                "good. Gain is the fall from the LM that a guide is over, or from the first LM.",
            )
            paper = Table(
                "The paper's estimates",
                [row for table, row in rows if table == "paper"],
                {"model": "", "estimate": "", **measures, "effective_samples": ".1f"},
                "These are of the joint model with endless candidates, and hold only for large n.",
            )
            parts += [headline, paper, self._against_n(windows)]
            parts += analyses.likelihoods(self.pools, analysed, p.candidates) if analysed else []
            parts += analyses.positions(self.pools, closely, p.position_candidates) if closely else []
        else:
            warnings.append("This energy was trained against truncated or tempered samples, so it has no perplexity.")
        parts += analyses.repetition(self.pools, analysed, p.candidates) if analysed else []
        if closely and p.block_tokens:
            parts.append(analyses.diversity(self.pools, closely, p.candidates, p.block_tokens))
        parts.append(analyses.accuracy(self.pools, windows, p.candidates))
        documents = len({window.document for window in windows})
        if documents < _LEAST_DOCUMENTS:
            warnings.append(f"Intervals from under {_LEAST_DOCUMENTS} documents are rough. Raise --prefixes.")
        spread = f"{len(windows)}, from {documents} {p.split} documents"
        facts = {
            "Corpus": without_path(source.name),
            "Prefixes": spread,
            "Precision": p.precision,
            "Tokens in a continuation": self.energy.spec.continuation_tokens,
        }
        return Report("Residual energy", facts, parts, warnings)


def _entry(name: str, given: Any, **loading: Any) -> Entry:
    manifest = manifest_of(given) if isinstance(given, Guide) or is_export(given) else {}
    is_lm = not isinstance(given, Guide) and manifest.get("kind", "language_model") == "language_model"
    model: Any = given if isinstance(given, Guide | FrozenLM) else (load_lm if is_lm else load_guide)(given, **loading)
    model = model if isinstance(model, FrozenLM | ResidualLM) else load_as(model, Energy)
    return Entry(name, model, manifest.get("training", {}).get("best_step"))


def evaluate_energy(energy: Energy, request: Request) -> Report | None:
    """Under torchrun each rank fills the cache for its share of the windows, and the first then reads them all."""
    protocol, source, lm = request.protocol(EnergyProtocol, "compare", "lm"), request.corpus(energy), request.lm
    loading: dict[str, Any] = {"device": request.device, "precision": protocol.precision}
    entries = [_entry(name, one, **loading) for name, one in request.compared(energy).items()]
    lm = lm if lm is None or isinstance(lm, FrozenLM) else load_lm(lm, **loading)
    evaluation = _Evaluation(entries, protocol, lm, request.device)
    windows = choose_windows(evaluation.energy, source, protocol)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1 and windows[rank::ranks]:
        evaluation.run(windows[rank::ranks], source)
    return None if rank else evaluation.run(windows, source)
