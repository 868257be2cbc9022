"""The library's front door. It turns names and keywords into guides, so it alone knows every kind of them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ParamSpec, Protocol, TypeVar

from transformers import LogitsProcessor

from steerlet import spacing
from steerlet.api.assembly import assembled, generator
from steerlet.api.comparing import compare as compare
from steerlet.api.evaluating import evaluate as evaluate
from steerlet.api.merging import linear_arguments
from steerlet.api.merging import merge as merge
from steerlet.api.naming import Name, banned, sorted_arguments, trained_steering
from steerlet.arguments import Arguments
from steerlet.data.documents import Document
from steerlet.errors import UserError
from steerlet.generation.contract import DECODING, Weighted, has
from steerlet.generation.prompts import Prompts
from steerlet.generation.sample import Sample
from steerlet.generation.skeleton import Story, given_sentences, write_stories
from steerlet.generation.streaming import Piece, pieces_of
from steerlet.guide_base.checks import check_in_use, check_text_scores
from steerlet.guide_base.saved import Guide, load_guide
from steerlet.guide_base.score import Score, scores_of
from steerlet.guides.bans.guide import BanProcessor
from steerlet.guides.foreign import text_scorer
from steerlet.guides.vector.control import ControlVector, names_a_gguf_file
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Precision

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


def load(
    name: Name,
    *,
    device: str | None = None,
    precision: Precision | None = None,
    trust_remote_code: bool = False,
    lm: Name | FrozenLM | None = None,
) -> Guide:
    """Load a trained guide.

    Args:
        name: A run folder, its export folder, the Hub id of an export, or a control vector's .gguf file.
        device: Where it runs. By default, a CUDA GPU if there is one.
        precision: Of the LM that it holds or reads, as in `load_lm`.
        trust_remote_code: Let code that comes with its models run, and import a guide's class that is not known.
        lm: The LM that it was trained on, if you have loaded or moved that.
    """
    if names_a_gguf_file(name):
        return ControlVector.from_gguf(name)
    return load_guide(name, device=device, precision=precision, trust_remote_code=trust_remote_code, lm=lm)


class _Entry(Protocol[P, R]):
    """A function of some prompts, and of the keywords `P`."""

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
            a control vector's "FILE.gguf", or an object of your own. See `check_guide`.
        plan: A decoder, which writes whole documents, or an encoder, which chooses among any LM's sentences. Both give
            `PlannedSample`s.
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
    return generator(**arguments).generate(prompts)


@_typed_by(Arguments)
def generate(prompts: Prompts = "", **arguments: Any) -> list[Sample]:
    """Continue one prompt or many, and give each prompt's samples in turn. The arguments are those of `stream`."""
    return list(stream(prompts, **arguments))


@_typed_by(Arguments)
def stream_text(prompts: Prompts = "", **arguments: Any) -> Iterator[Piece]:
    """Yield the samples' text as it is written. The arguments are those of `stream`.

    Where a guide chooses among candidates, a sample comes in one piece. Closing the iterator stops the writing.
    """
    arguments.setdefault("progress", False)
    writer = generator(**arguments)
    return pieces_of(writer, writer.prompts(prompts))


def ban_processor(ban: Any, tokenizer: Any) -> LogitsProcessor:
    """A ban, as `generate` takes it, for the `logits_processor` of a `transformers` model's own `generate`."""
    return BanProcessor(banned(ban), tokenizer)


@contextmanager
def steering(model: Any, guides: Any) -> Iterator[None]:
    """Within this `with` block, guides steer a `transformers` model. They are those that `merge` takes."""
    with ExitStack() as hooks:
        for guide in trained_steering(linear_arguments(guides)):
            hooks.enter_context(guide.hooked(model))
        yield


def infill(texts: Prompts, **arguments: Any) -> list[Sample]:
    """Write the sentence that `___` stands for in each text, with the `plan` that is given."""
    if not (arguments.get("plan") or arguments.get("guides")):
        raise UserError("infilling needs a decoder or an encoder. Give plan=DIR.")
    arguments["infill"] = True
    return generate(texts, **arguments)


def fill(sentences: Sequence[str], **arguments: Any) -> list[Story]:
    """Write `samples` stories. Each gap continues the story so far, and is cut back to its last whole sentence.

    The arguments are those of `stream`. The LM does not see the sentence that follows a gap.
    """
    fixed = given_sentences(sentences)
    settings = sorted_arguments(Arguments(**arguments))
    if settings.plan:
        raise UserError("a skeleton takes no plan. To fill a gap with a plan, use --infill.")
    # Each story is a prompt of its own, with one sample for each gap.
    return write_stories(assembled(replace(settings, samples=1)), fixed, settings.samples)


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
    arguments.setdefault("precision", "fp32")
    arguments.setdefault("max_new_tokens", 4)
    settings = sorted_arguments(Arguments(guides=[guide], lm=lm, **arguments))
    for candidate, _ in (*settings.scorer, *settings.guides):
        needs_an_lm = isinstance(candidate, Guide) or has(candidate, *DECODING, "weigh")
        if not needs_an_lm:
            check_scorer(candidate)
            return
    check_in_use(assembled(replace(settings, progress=False)))


def score(
    guide: Any,
    texts: str | Iterable[str | Sequence[str]],
    *,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    lm: Name | FrozenLM | None = None,
) -> list[Score]:
    """Score each text, in order.

    Args:
        guide: A run folder, an export, what `load` gave, or an object of your own with `score`.
        texts: One text or many. A text may also be a list of its sentences, which are then not split again.
        device: Where a guide that is given by name runs. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with its models run.
        progress: Show progress on standard error.
        lm: The LM that the guide was trained on, if you have loaded or moved that.
    """
    if isinstance(texts, str):
        texts = [texts]
    documents = []
    for text in texts:
        if isinstance(text, str):
            documents.append(Document(text))
        else:
            documents.append(Document(spacing.joined(text), parts={"sentences": list(text)}))
    if isinstance(guide, str | os.PathLike):
        guide = load(guide, device=device, trust_remote_code=trust_remote_code, lm=lm)
    return list(scores_of(guide, documents, len(documents), progress))
