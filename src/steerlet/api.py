"""The library's front door. It turns names and keywords into guides, so it alone knows every kind of them."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from steerlet.arguments import GUIDES, Arguments
from steerlet.console import notice, quiet_repeats
from steerlet.data.documents import Document
from steerlet.data.words import WordList, are_plain_words, plain_words, read_words, topics
from steerlet.errors import UserError, require_at_least
from steerlet.evaluation import dexperts
from steerlet.evaluation.comparison import PLAIN, compare_generators
from steerlet.evaluation.report import Report
from steerlet.evaluation.request import Request
from steerlet.evaluation.settings import DEXPERTS_FLUENCY_LM, DEXPERTS_SAMPLING
from steerlet.generation.checks import check_in_use, check_text_scores
from steerlet.generation.contract import DECODING, SCORING, Weighted, has, name_of
from steerlet.generation.generator import Generator, Sample, pool_size
from steerlet.generation.options import Options
from steerlet.generation.prompts import Prompts, checked
from steerlet.generation.saved import Guide, class_of, load_as, load_guide, manifest_of
from steerlet.generation.score import Score, scores_of
from steerlet.generation.skeleton import Story, given_sentences, write_stories
from steerlet.generation.spelling import spelled, with_weight
from steerlet.generation.streaming import Piece, pieces_of
from steerlet.guides.bans.guide import Ban, BanProcessor
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.residual_lm import ResidualLM
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.guides.foreign import Processor, text_scorer
from steerlet.guides.pplm.choices import target_of, weighted_list
from steerlet.guides.pplm.experiments import evaluate_steering
from steerlet.guides.pplm.head import Attribute
from steerlet.guides.pplm.steering import ranking_guides, steering_guides
from steerlet.guides.repetition import RepetitionPenalty
from steerlet.guides.time_control.coherence import Coherence
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.planner import Planner
from steerlet.guides.value.guide import Value
from steerlet.guides.value.hooked import hooked
from steerlet.guides.value.merge import Dtype, merge_guides
from steerlet.imports import import_object, is_import_path
from steerlet.lm.devices import usual_precision
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm, sharing_lms
from steerlet.lm.settings import DEFAULT_LM, Precision, held_in
from steerlet.lm.variants import running_as
from steerlet.storage import is_export, local_path

Name = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R", covariant=True)
_KEYWORDS = {Energy: "energy", Attribute: "attribute", Encoder: "coherence", Decoder: "plan", ResidualLM: "residual"}


def load(
    name: Name,
    *,
    device: str | None = None,
    precision: Precision | None = None,
    trust_remote_code: bool = False,
    lm: FrozenLM | None = None,
) -> Guide:
    """Load a trained guide.

    Args:
        name: A run folder, its export folder, or the Hub id of an export.
        device: Where it runs. By default, a CUDA GPU if there is one.
        precision: Of the LM that it holds or reads, as in `load_lm`.
        trust_remote_code: Let code that comes with its models run, and import a guide's class that is not known.
        lm: The LM that it was trained on, if you have loaded that.
    """
    return load_guide(name, device=device, precision=precision, trust_remote_code=trust_remote_code, lm=lm)


def _export_in(text: str) -> str | None:
    """What is left of DIR[:LABEL][:WEIGHT] without its label and weight, where that is an export here or on the Hub."""
    if found := next(filter(is_export, (text.rsplit(":", cuts)[0] for cuts in range(3))), None):
        return found
    name = text.partition(":")[0]
    try:
        return name if not Path(name).exists() and manifest_of(name) else None
    except UserError:
        if name.startswith("runs/") or (not is_import_path(text) and name.count("/") != 1 and name not in topics()):
            raise
        return None


def _sorted_one(choice: Any, a: Arguments) -> tuple[str, Any]:
    """The keyword that takes one of `guides`, and what to give it. Only a user's own stays under `guides`."""
    first = choice[0] if isinstance(choice, tuple) else choice
    first = os.fspath(first) if isinstance(first, os.PathLike) else first
    export = _export_in(first) if isinstance(first, str) else None
    if export or isinstance(first, Guide):
        kind = class_of(manifest_of(export), export, a.trust_remote_code) if export else type(first)
        if keyword := next((name for known, name in _KEYWORDS.items() if issubclass(kind, known)), None):
            return keyword, choice
    given, weight = with_weight((first, *choice[1:]) if isinstance(choice, tuple) else first)
    if export:
        given = load_guide(given, device=a.device, trust_remote_code=a.trust_remote_code)
    elif isinstance(given, str) and given.endswith(".py"):
        raise UserError(f"name the guide in that file, as in {given}:NAME.")
    elif isinstance(given, WordList) or (isinstance(given, str) and (Path(given).is_file() or given in topics())):
        return "words", (given, weight)
    elif (
        isinstance(given, str) and is_import_path(given) and not Path(given.rpartition(":")[0], "config.json").exists()
    ):
        given = import_object(given)
    given = given() if isinstance(given, type) else given
    if isinstance(given, LogitsProcessor | LogitsProcessorList):
        return "guides", (Processor(given), weight)
    if has(given, *DECODING, *SCORING):
        return "guides", (given, weight)
    if isinstance(given, str) or callable(given):
        return "scorer", (given, weight)
    raise UserError(f"{name_of(given)} is no guide: it has none of the methods {', '.join(DECODING + SCORING)}.")


def _banned(given: Any) -> tuple[str, ...]:
    """A string or a path alone is a file. In a list, a string is a word, unless it ends in .txt."""
    if isinstance(given, str | os.PathLike):
        return read_words(os.fspath(given)).words
    if isinstance(given, WordList):
        return given.words
    if not isinstance(given, list | tuple | set):
        raise UserError(f"ban must be a file or a list of words, not {given!r:.80}.")
    each = ((one,) if isinstance(one, str) and not one.endswith(".txt") else _banned(one) for one in given)
    return plain_words(sorted(word for words in each for word in words)).words


def _sorted(a: Arguments) -> Arguments:
    a = replace(a, words=plain_words(a.words)) if are_plain_words(a.words) else a
    found = {name: [] if name == "guides" else list(a.listed(name)) for name in GUIDES}
    for keyword, choice in (_sorted_one(choice, a) for choice in a.listed("guides")):
        found[keyword].append(choice)
    a = replace(a, **found)  # type: ignore[arg-type]
    a.check(any(has(guide, *SCORING) for guide, _ in a.guides), bool(_values(a)))
    return a


def _values(a: Arguments) -> list[tuple[Value, float]]:
    strength = 1.0 if a.strength is None else a.strength
    return [(guide, weight * strength) for guide, weight in a.guides if isinstance(guide, Value)]


def _text_scorers(choices: list[Any], **loading: Any) -> Iterator[Weighted]:
    seen = Counter(["energy", "attribute", "words", "coherence"])  # These names are the built-in guides'.
    for given, weight in map(with_weight, choices):
        scorer = text_scorer(given, **loading)
        seen[scorer.name] += 1
        yield Weighted(scorer, weight, f"{scorer.name} {seen[scorer.name]}" if seen[scorer.name] > 1 else None)


@torch.inference_mode(False)
@sharing_lms()
def _generator(a: Arguments) -> Generator:
    """`a` is sorted. What is quick to check comes first, and the LM last."""
    loading: dict[str, Any] = {"device": a.device, "trust_remote_code": a.trust_remote_code}
    a = replace(a, lm=load_lm(a.lm, precision=held_in(a.precision))) if isinstance(a.lm, torch.nn.Module) else a
    lent, precision = a.lm if isinstance(a.lm, FrozenLM) else None, held_in(a.precision)

    def loaded(choices: list[Any], kind: type[Guide], **own: Any) -> list[Weighted]:
        return [Weighted(load_as(one, kind, **loading, **own), weight) for one, weight in map(with_weight, choices)]

    lists, bans = list(map(weighted_list, a.words)), [Weighted(Ban(_banned(a.ban)))] if a.ban else []
    targets = [target_of(choice, **loading, precision=precision, lm=lent) for choice in a.attribute]
    energies, residuals = loaded(a.energy, Energy, precision=precision, lm=lent), loaded(a.residual, ResidualLM)
    plans = [replace(one, guide=Planner(one.guide, a)) for one in loaded(a.plan, Decoder, precision=precision)]
    decoder = plans[0].guide.decoder if plans else None
    scorers = [
        *energies,
        *(
            Weighted(Coherence(x.guide, decoder and decoder.marks), -x.weight)
            for x in loaded(a.coherence, Encoder, lm=lent)
        ),
        *_text_scorers(a.scorer, **loading),
    ]
    own = [Weighted(guide, weight) for guide, weight in a.guides if not isinstance(guide, Value)]
    own += [Weighted(Value.summed(values))] if (values := _values(a)) else []

    lm = decoder.lm if decoder else a.lm
    if lm is None:  # That of the guide that depends on it most
        guides = [*(one.guide for one in residuals), *(one.attribute for one in targets)]
        guides += [one.guide for one in (*own, *energies) if isinstance(one.guide, Guide)]
        lm = next((getattr(guide, "lm", None) or guide.lm_name for guide in guides), DEFAULT_LM)
    lm = lm if isinstance(lm, FrozenLM) else load_lm(lm, **loading, precision=precision)
    can_rank, writing = pool_size([*scorers, *own], a) > 1, running_as(lm, a.precision, a.compile)
    options = replace(a, min_dist=0.0) if plans else a  # A plan's marks repeat, whatever the text.
    steers, ranking = steering_guides(lm, targets, lists, options, a.pplm, a.temperature, can_rank)
    own += [Weighted(RepetitionPenalty(a.repetition_penalty))] if a.repetition_penalty != 1 else []
    return Generator(writing, [*bans, *steers, *residuals, *plans, *scorers, *ranking, *own], a, a.progress)


def generator(**arguments: Any) -> Generator:
    """Guides and settings, loaded and checked once. The arguments are those of `stream`."""
    return _generator(_sorted(Arguments(**arguments)))


@torch.inference_mode(False)
def reward_scorer(choice: Any, lm: FrozenLM, trust_remote_code: bool = False) -> Weighted:
    """One guide, spelled as for `generate`, as a scorer of that LM's texts."""
    loading: dict[str, Any] = {"device": str(lm.device), "trust_remote_code": trust_remote_code}
    keyword, given = _sorted_one(choice, Arguments(**loading))
    if keyword == "attribute":
        return ranking_guides([target_of(given, **loading, lm=lm)], [])[0]
    if keyword == "words":
        return ranking_guides([], [weighted_list(given)])[0]
    guide, weight = with_weight(given)
    if keyword == "energy":
        return Weighted(load_as(guide, Energy, **loading, lm=lm), weight)
    if keyword == "coherence":
        return Weighted(Coherence(load_as(guide, Encoder, **loading, lm=lm), None), -weight)
    if keyword == "scorer":
        return Weighted(text_scorer(guide, **loading), weight)
    if keyword != "guides" or not has(guide, *SCORING):
        raise UserError(
            f"{choice} scores no text, so it cannot be a reward. Give a head and its label, an energy, a word list, a "
            "Hugging Face classifier, or package.module:function."
        )
    return Weighted(guide, weight)


def _loaded_values(guides: Any) -> list[tuple[Value, float]]:
    choices = map(with_weight, guides if type(guides) is list else [guides])
    if not (values := [(load_as(one, Value, device="cpu"), weight) for one, weight in choices]):
        raise UserError("give a value guide or more.")
    return values


def merge(
    guides: Any, out: Name, *, lm: Name | None = None, dtype: Dtype | None = None, trust_remote_code: bool = False
) -> Path:
    """Fold value guides into their LM, and write a Hugging Face folder that needs no steerlet.

    Args:
        guides: One or a list. Each is "DIR[:WEIGHT]", what `load` gave, or (guide, weight).
        out: A new or empty folder, or one that holds an earlier merge and nothing else.
        lm: Where the guides' LM is, if it has moved.
        dtype: float32, bfloat16 or float16. By default, the one that the LM is stored in.
        trust_remote_code: Let code that comes with the model run.
    """
    folder = local_path(out, "--out")
    merge_guides(_loaded_values(guides), folder, None if lm is None else os.fspath(lm), dtype, trust_remote_code)
    return folder


class Reweighable:
    """Guides that are loaded once, and generators with other weights for them. The arguments are those of `stream`.

    Attributes:
        weights: Each guide's own, by its name: that of its folder or file, with a head's label.
    """

    @sharing_lms()
    def __init__(self, **arguments: Any) -> None:
        a = Arguments(**{**arguments, "progress": False})
        loading: dict[str, Any] = {"device": a.device, "trust_remote_code": a.trust_remote_code}
        held = {**loading, "precision": held_in(a.precision)}
        self.weights: dict[str, float] = {}
        self._loaded: dict[str, tuple[str, tuple[Any, ...]]] = {}
        given = [(keyword, choice) for keyword in GUIDES for choice in a.listed(keyword)]
        for keyword, choice in given:
            name = Path(spelled(with_weight(choice)[0])).name.removesuffix(".txt")
            keyword, choice = _sorted_one(choice, a) if keyword == "guides" else (keyword, choice)
            if keyword == "attribute":
                target = target_of(choice, **held)
                parts: tuple[Any, ...] = (target.attribute, target.attribute.labels[target.label])
                name, weight = f"{name.partition(':')[0]}:{parts[1]}", target.weight
            else:
                one, weight = weighted_list(choice) if keyword == "words" else with_weight(choice)
                if kind := next((kind for kind, known in _KEYWORDS.items() if known == keyword), None):
                    one = load_as(one, kind, **held)
                parts = (text_scorer(one, **loading) if keyword == "scorer" else one,)
            if name in self.weights:
                raise UserError(f"two guides are named {name}. Rename the folder or file of one.")
            self.weights[name], self._loaded[name] = weight, (keyword, parts)
        self._arguments = replace(a, ban=a.ban and list(_banned(a.ban)))
        lm = self.generator({}).lm
        self._arguments = replace(
            self._arguments, lm=None if any(x == "plan" for x, _ in self._loaded.values()) else lm.origin or lm
        )

    def generator(self, weights: Mapping[str, float], **options: Any) -> Generator:
        found: dict[str, Any] = {keyword: [] for keyword in GUIDES}
        for name, (keyword, parts) in self._loaded.items():
            found[keyword].append((*parts, weights.get(name, self.weights[name])))
        return _generator(_sorted(replace(self._arguments, **found, **options)))


class _Entry(Protocol[P, R]):
    def __call__(self, prompts: Prompts = "", *args: P.args, **arguments: P.kwargs) -> R: ...


def _typed_by(_: Callable[P, Any]) -> Callable[[Callable[..., R]], _Entry[P, R]]:
    """Tells type checkers that a function's keywords are the fields of a dataclass."""
    return lambda function: function  # type: ignore[return-value]


@_typed_by(Arguments)
def stream(prompts: Prompts = "", **arguments: Any) -> Iterator[Sample]:
    """Yield each prompt's samples as they are finished. Every prompt is checked before the first is written.

    A trained guide is a run folder, an export, a Hub id, or what `load` gave. Each keyword for guides takes one or a
    list, and a weight is given as "NAME:WEIGHT" or as (guide, weight).

    Args:
        prompts: One text or many. A conversation, which is a list of messages, stands for a text.
        lm: A Hugging Face id, a folder, or what `load_lm` gave. By default the LM that a guide was trained on.
        guides: Any guides: all that the keywords below take, "package.module:name", a `transformers.LogitsProcessor`,
            or an object of your own. See `check_guide`.
        plan: A decoder. It writes whole documents, and gives `PlannedSample`s.
        attribute: "DIR:LABEL[:WEIGHT]" or (guide, label[, weight]). A negative weight steers away.
        words: A file, a built-in topic, or a list of words.
        ban: A file, or a list of words and phrases, none of which will appear.
        residual: A residual LM, whose logits are added to the LM's.
        energy: An energy. Candidates are resampled by exp(−E).
        coherence: An encoder. Smoother candidates are preferred.
        scorer: "MODEL[:LABEL]" for a Hugging Face classifier or reward model, or a function or object of your own.
            See `check_scorer`.
        pplm: PPLM's own settings, as a `Pplm`.
        device: Where models that are given by name run. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with a model or an export run.
        progress: Show progress on standard error.
        samples, candidates, max_new_tokens, seed, strength, sentences and the rest: As the command's flags.
    """
    return generator(**arguments).write(prompts)


@_typed_by(Arguments)
def generate(prompts: Prompts = "", **arguments: Any) -> list[Sample]:
    """Continue one prompt or many, and give each prompt's samples in turn. The arguments are those of `stream`."""
    return list(stream(prompts, **arguments))


@_typed_by(Arguments)
def stream_text(prompts: Prompts = "", **arguments: Any) -> Iterator[Piece]:
    """Yield the samples' text as it is written. The arguments are those of `stream`.

    Where a guide chooses among candidates, a sample comes in one piece. Closing the iterator stops the writing.
    """
    writer = generator(**{"progress": False, **arguments})
    return pieces_of(writer, writer.prompts(prompts))


def ban_processor(ban: Any, tokenizer: Any) -> LogitsProcessor:
    """A ban, as `generate` takes it, for the `logits_processor` of a `transformers` model's own `generate`."""
    return BanProcessor(_banned(ban), tokenizer)


def steering(model: Any, guides: Any) -> AbstractContextManager[None]:
    """Within this `with` block, value guides steer a `transformers` model. They are given as to `merge`."""
    return hooked(model, Value.summed(_loaded_values(guides)))


def infill(texts: Prompts, **arguments: Any) -> list[Sample]:
    """Write the sentence that `___` stands for in each text, with the decoder that `plan` names."""
    if not (arguments.get("plan") or arguments.get("guides")):
        raise UserError("infilling needs a decoder. Give plan=DIR.")
    return generate(texts, **{**arguments, "infill": True})


def fill(sentences: Sequence[str], **arguments: Any) -> list[Story]:
    """Write `samples` stories. Each gap continues the story so far, and is cut back to its last whole sentence.

    The arguments are those of `stream`. The LM does not see the sentence that follows a gap.
    """
    fixed, a = given_sentences(sentences), _sorted(Arguments(**arguments))
    if a.plan:
        raise UserError("a skeleton takes no plan. To fill a gap with a decoder, use --infill.")
    return write_stories(_generator(replace(a, samples=1)), fixed, a.samples)


def check_scorer(guide: Any) -> None:
    """Raise a UserError unless `guide` keeps the contract that resampling relies on.

    It must give one number for each text, empty and non-ASCII ones too, and the same number whenever it is asked and
    whichever other texts come with it.
    """
    check_text_scores(Weighted(text_scorer(guide)))


def check_guide(guide: Any, lm: Name | FrozenLM | None = None, **arguments: Any) -> None:
    """Raise a UserError unless `guide`, which is anything that `guides` takes, keeps the contract.

    A row's distribution and a text's score must be the same when asked again and when alone, and its state must follow
    rows that leave or repeat. A `Guide` must be the same once saved and loaded. `lm` is by default the guide's own, and
    the other arguments are those of `stream`.
    """
    a = _sorted(Arguments(guides=[guide], lm=lm, **{"precision": "fp32", "max_new_tokens": 4, **arguments}))
    if a.scorer or (a.guides and not isinstance(a.guides[0][0], Guide) and not has(a.guides[0][0], *DECODING, "weigh")):
        return check_text_scores(Weighted(text_scorer((a.scorer or a.guides)[0][0])))  # It needs no LM.
    check_in_use(_generator(replace(a, progress=False)))


def score(
    guide: Any,
    texts: str | Iterable[str | Sequence[str]],
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    lm: FrozenLM | None = None,
) -> list[Score]:
    """Score each text, in order.

    Args:
        guide: A run folder, an export, what `load` gave, or an object of your own with `score`.
        texts: One text or many. A text may also be a list of its sentences, which are then not split again.
        device: Where a guide that is given by name runs. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with its models run.
        progress: Show progress on standard error.
        lm: The LM that the guide was trained on, if you have loaded that.
    """
    documents = [
        Document(text) if isinstance(text, str) else Document(" ".join(text), None, {"sentences": list(text)})
        for text in ([texts] if isinstance(texts, str) else texts)
    ]
    if isinstance(guide, str | os.PathLike):
        guide = load(guide, device=device, trust_remote_code=trust_remote_code, lm=lm)
    return list(scores_of(guide, documents, len(documents), progress))


@sharing_lms()
def evaluation(
    guide: Any = None, *, words: Sequence[Any] = (), trust_remote_code: bool = False, **arguments: Any
) -> Report | None:
    """`evaluate`'s report, which is None on every rank but the first."""
    if (guide is None) == (not words):
        raise UserError("give either a guide's folder or --words.")
    own = {field.name: arguments.pop(field.name) for field in fields(Request) if field.name in arguments}
    request = Request(guide, **own, settings=arguments)
    if request.device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        request = replace(request, device=f"cuda:{os.environ['LOCAL_RANK']}")
    is_energy = guide is not None and manifest_of(guide).get("kind") == Energy.kind
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not is_energy:
        raise UserError("only an energy's evaluation is spread over ranks. Start this one without torchrun.")
    if guide is None:
        return evaluate_steering(None, words, request)
    if not isinstance(guide, Guide):
        precision = held_in(arguments.get("precision", EnergyProtocol.precision)) if is_energy else None
        lent = request.lm if isinstance(request.lm, FrozenLM) and is_energy else None
        guide = load(guide, device=request.device, precision=precision, trust_remote_code=trust_remote_code, lm=lent)
    return guide.evaluate(request)


def _rows(found: Report | None, report: Name | None) -> list[dict[str, Any]]:
    for warning in found.warnings if found else ():
        notice(warning)
    if found and report is not None:
        found.write(local_path(report, "report"))
    return found.rows if found else []


def evaluate(
    guide: Name | Guide | None = None, *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give the rows of every table, each with its `table`'s name.

    Args:
        guide: A head, an energy, an encoder or a decoder. Or give `words`, a list of word lists.
        report: Where to write an HTML report.
        compare: Other guides of the same kind for the same tables; beside an energy, LMs and residual LMs too.
        source: The corpus, which `reading` says how to read. By default the guide's own, or for a head none.
        targets: A head's "LABEL[:WEIGHT]" to steer to. By default both poles of a sentiment, or away from toxic.
        fine_tuned: An LM for each target, fine-tuned on it.
        prompts: For steering. By default the paper's prefixes.
        lm: The LM to steer or resample. By default the guide's.
        arguments: The command's other flags, such as samples, judge or candidates.
    """
    with quiet_repeats():
        return _rows(evaluation(guide, **arguments), report)


def _plain_beside(first: Generator, device: str | None, system: str | None) -> Generator:
    """The LM alone, sampled as `first` is. For a plan, that is the LM that its decoder started from."""
    plans = [one.guide.decoder for one in first.guides if isinstance(one.guide, Planner)]
    lm = load_lm(plans[0].lm_name, device=device) if plans else first.lm.origin or first.lm
    if first.options.precision and lm.reload:  # It was loaded in that arm's own precision.
        lm = running_as(lm, usual_precision(lm.device))
    common = ("samples", "top_k", "top_p", "temperature", "greedy", "seed", "chat", "min_p", "stop")
    options = {name: getattr(first.options, name) for name in common}
    options.update(chat=first.options.chat or bool(first.options.system), system=system)
    return Generator(lm, [], Options(**options, max_new_tokens=first.resampler.new_tokens))


def _arms(arms: Mapping[str, Any], strengths: Sequence[float]) -> dict[tuple[str, float | None], Generator]:
    """By name and strength. An arm that steers, and names no strength of its own, runs at each of `strengths`."""
    if not arms or PLAIN in arms:
        raise UserError(f"give an arm or more to compare, under names other than {PLAIN!r}.")
    for strength in strengths:
        require_at_least(0, strength=strength)
    generators = {}
    for name, arm in arms.items():
        a = _sorted(Arguments(**arm))
        is_swept = strengths and (a.words or a.attribute or _values(a)) and a.strength is None
        for own in strengths if is_swept else [a.strength]:
            generators[name, own] = _generator(_sorted(replace(a, strength=own)))
    return generators


def _dexperts(
    source: Any,
    arms: Mapping[str, Mapping[str, Any]],
    strengths: Sequence[float],
    split: str = "test",
    max_prompts: int | None = None,
    judge: str | None = None,
    fluency_lm: str = DEXPERTS_FLUENCY_LM,
    **shared: Any,
) -> Report:
    if shared.pop("target", None) or shared.pop("topic", None):
        raise UserError("the DExperts protocol has its own targets. Leave out --target and --topic.")
    prompts, device = dexperts.labelled_prompts(source, split, max_prompts), shared.get("device")
    whole = {name: {**DEXPERTS_SAMPLING, **shared, **arm} for name, arm in arms.items()}
    for name in (name for name, arm in whole.items() if dexperts.toward(arm, "negative") == arm):
        notice(f"The arm {name!r} has no {{label}} or {{sign}}, so it writes the same for both targets.")
    sides = {label: _arms(dexperts.toward(whole, label), strengths) for label in dexperts.OPPOSITE}
    plain = _plain_beside(next(iter(sides["positive"].values())), device, shared.get("system"))
    systems = {key: {label: side[key] for label, side in sides.items()} for key in sides["positive"]}
    return dexperts.run_protocol(
        prompts, {(PLAIN, None): dict.fromkeys(sides, plain), **systems}, device, judge, fluency_lm
    )


@sharing_lms()
def comparison(
    prompts: Any,
    arms: Mapping[str, Mapping[str, Any]],
    *,
    strengths: Sequence[float] = (),
    protocol: str | None = None,
    **shared: Any,
) -> Report:
    """`compare`'s report."""
    if protocol == "dexperts":
        return _dexperts(prompts, arms, strengths, **shared)
    if protocol or shared.keys() & {"split", "max_prompts"}:
        raise UserError("the only protocol is dexperts, and split and max_prompts go with it.")
    texts, device = checked(prompts), shared.get("device")
    if not texts or not all(isinstance(text, str) for text in texts):
        raise UserError("give a prompt or more, as text. A system prompt goes in an arm, or among what they share.")
    judging = {name: shared.pop(name) for name in ("target", "topic", "judge", "fluency_lm") if name in shared}
    generators = _arms({name: {**shared, **arm} for name, arm in arms.items()}, strengths)
    plain = _plain_beside(next(iter(generators.values())), device, shared.get("system"))
    return compare_generators(texts, {(PLAIN, None): plain, **generators}, device, **judging)


def compare(
    prompts: Any, arms: Mapping[str, Mapping[str, Any]], *, report: Name | None = None, **arguments: Any
) -> list[dict[str, Any]]:
    """Give a row of control, fluency, diversity and speed for the plain LM and for each arm.

    Args:
        prompts: One text or many.
        arms: Each arm's name, and its arguments for `generate`.
        report: Where to write an HTML report.
        arguments: `strengths` for each steered arm to run at; the `topic`, or the `target` label of a `judge`, that
            counts as on target; `fluency_lm`; and any arguments of `generate` that all arms share. With
            `protocol="dexperts"`, `prompts` is a labelled source, of which `split` and `max_prompts` choose a part.
    """
    with quiet_repeats():
        return _rows(comparison(prompts, arms, **arguments), report)
