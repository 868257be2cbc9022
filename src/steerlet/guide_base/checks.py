"""Whether a guide keeps the contract that the loop relies on."""

import json
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Weighted, has
from steerlet.generation.generator import Generator
from steerlet.guide_base.saved import Guide, load_guide
from steerlet.tokenization.tokens import Ids

_PROMPTS = ("The mayor said that the bridge", "A", "The mayor said that the harbour")
_TEXTS = [" went home.", "", " did not go to the café,\nand so on and so on", " went home.", " 東京"]
_STEPS = 4
#: The most total variation between two next-token distributions that rounding can explain
_MOST_ROUNDING = 0.01


def _check_scores(name: str, score: Callable[[str, list[str]], list[float]]) -> None:
    """A text's score must not depend on the other texts in the call, or on earlier calls."""
    for prompt in ("The mayor", ""):
        together = score(prompt, list(_TEXTS))
        trials = {
            "is asked again": score(prompt, list(_TEXTS)),
            "comes in another order": score(prompt, _TEXTS[::-1])[::-1],
            "comes alone": [score(prompt, [text])[0] for text in _TEXTS],
        }
        for when, scores in trials.items():
            for text, first, second in zip(_TEXTS, together, scores, strict=True):
                if not math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-3):
                    raise UserError(f"{name} scores {text!r} {first:g}, but {second:g} when it {when}.")


def check_text_scores(scorer: Weighted) -> None:
    """Check a guide's `score`, which takes texts."""
    _check_scores(scorer.name, scorer.text_scores)


def _check_token_scores(scorer: Weighted, generator: Generator) -> None:
    """Check a guide's `weigh`, which takes token ids."""
    tokens = generator.lm.tokens

    def score(prompt: str, texts: list[str]) -> list[float]:
        prompt_ids, *encoded = tokens.encode([prompt, *texts])
        continuations = [ids or tokens.context([]) for ids in encoded]  # A real continuation is never empty.
        scores = scorer.scores(tokens, [prompt_ids], [continuations])
        if scores.shape != (1, len(texts)):
            raise UserError(f"{scorer.name} must weigh to [prompts, continuations], not to {list(scores.shape)}.")
        return scores[0].tolist()

    _check_scores(scorer.name, score)


def _last_distributions(generator: Generator, rows: Sequence[int], staying: list[int] | None = None) -> Tensor:
    """The next-token distributions [rows, vocabulary] of those test prompts, after a few greedy tokens.

    If `staying` is given, only those rows go on from halfway.
    """
    lm = generator.lm
    prompts = generator.prompts([_PROMPTS[row] for row in rows])
    contexts = [prompt.context(lm.tokens) for prompt in prompts]
    keys = [[("check", row)] for row in rows]
    with lm.running():
        state = generator.resampler.start(Batch(lm, contexts, keys, _STEPS + 1, prompts))
        for step in range(_STEPS):
            tokens = state.logits().argmax(-1)
            if staying is not None and step == _STEPS // 2:
                selected = torch.tensor(staying, device=lm.device)
                state.select(selected)
                tokens = tokens[selected]
            state.step(tokens)
        return state.logits().softmax(-1)


def _require_same(name: str, when: str, distributions: Tensor, expected: Tensor) -> None:
    total_variation = float((distributions - expected).abs().sum(-1).max()) / 2
    if not total_variation < _MOST_ROUNDING:  # NaN fails too.
        raise UserError(f"{name} gives another distribution when it {when}: {total_variation:.0%} of it moves.")


def _check_decoding(name: str, generator: Generator) -> None:
    """A row's distribution must not depend on the other rows, or on earlier calls."""
    rows = range(len(_PROMPTS))
    together = _last_distributions(generator, rows)
    if together.isnan().any():
        raise UserError(f"{name} gives logits of NaN or +inf, or rules out every token.")
    _require_same(name, "is asked again", _last_distributions(generator, rows), together)

    alone = torch.cat([_last_distributions(generator, [row]) for row in rows])
    _require_same(name, "has a row alone", alone, together)

    staying = [1, 2, 2]
    _require_same(name, "has rows leave and repeat", _last_distributions(generator, rows, staying), together[staying])


def _tokens_written(generator: Generator) -> list[Ids]:
    return [sample.token_ids for sample in generator.generate(_PROMPTS)]


def _check_export(checked: Weighted, generator: Generator) -> None:
    """A guide that is saved and loaded must write what it wrote before."""
    with tempfile.TemporaryDirectory() as folder:
        checked.guide.save(folder)
        loaded = load_guide(folder, device=generator.lm.device, lm=generator.lm)
        guides = []
        for weighted in generator.guides:
            guides.append(replace(weighted, guide=loaded) if weighted is checked else weighted)
        with_loaded = Generator(generator.lm, guides, generator.options, progress=False)
        writes_the_same = _tokens_written(generator) == _tokens_written(with_loaded)
    if loaded.fingerprint != checked.guide.fingerprint or not writes_the_same:
        raise UserError(
            f"{checked.name} is another guide once it is saved and loaded. Keep all its state in its network."
        )


def check_in_use(generator: Generator) -> None:
    """Check every part of the contract that the generator's guides have. They are what one guide of a user's became."""
    try:
        json.dumps(generator.fingerprints())
    except TypeError as error:
        raise UserError(f"a guide's fingerprint must be a JSON value: {error}.") from None
    _check_decoding(generator.guides[0].name, generator)
    for weighted in generator.guides:
        if has(weighted.guide, "weigh"):
            _check_token_scores(weighted, generator)
        elif has(weighted.guide, "score"):
            check_text_scores(weighted)
        if isinstance(weighted.guide, Guide):
            _check_export(weighted, generator)
