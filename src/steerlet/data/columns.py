"""Which of a row's columns are read, and as what.

A role is what a column is read as: the `text`, the `prompt`, the `chosen` side of a pair. A form is a set of roles with
their columns' names. A row is read in the first form whose columns it has. A new form goes last, so that it changes
the reading of no file.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from steerlet.data.documents import BadRow
from steerlet.data.settings import LogSettings, PromptSettings, ReadSettings

_NAMES_SHOWN = 20
_NAME_CHARACTERS_SHOWN = 40
_DOCUMENT_ROLES = ("text", "sections", "sentences")
# Any form but a document's is an exchange, and may have these columns too.
_AROUND_AN_EXCHANGE = ("system", "history", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Form:
    """One way in which a row lays out a document.

    Attributes:
        required: The name of each role's column.
        optional: The same for roles that a row may lack.
        is_last_resort: Its names are common as values, and in tables that hold no corpus. So wherever a header, a sheet
            or a file has to be chosen, any other form wins.
        takes_lone_replies: A pair of this form needs no prompt.
    """

    required: dict[str, str]
    optional: dict[str, str] = field(default_factory=dict)
    is_last_resort: bool = False
    takes_lone_replies: bool = False


class Column(NamedTuple):
    """A column's `name` in the row, and the `path` that found it. A dotted path goes on into the column's fields."""

    name: str
    path: str


class Match(NamedTuple):
    """The form that a row has, and its column for each role."""

    form: Form
    columns: dict[str, Column]


_CHOSEN = {"chosen": "chosen", "rejected": "rejected"}
_POSITIVE = {"chosen": "positive", "rejected": "negative"}
# Two-choice questions, as in Anthropic's model-written evaluations and contrastive activation addition
_MATCHING = {"chosen": "answer_matching_behavior", "rejected": "answer_not_matching_behavior"}
_ALPACA_INPUT = {"input": "input"}

_FORMS = (
    Form({"text": "text"}),
    Form({"sections": "sections"}),
    Form({"sentences": "sentences"}),
    Form({"prompt": "prompt", "response": "response"}),
    Form({"prompt": "conversations"} | _CHOSEN),
    Form({"instruction": "instruction"} | _CHOSEN, _ALPACA_INPUT),
    Form({"prompt": "prompt"} | _CHOSEN),
    Form({"prompt": "question"} | _CHOSEN),
    Form(_CHOSEN),
    Form({"messages": "messages"}),
    Form({"prompt": "prompt", "response": "completion"}),
    Form({"instruction": "instruction", "response": "output"}, _ALPACA_INPUT),
    Form({"messages": "conversations"}),
    Form({"messages": "conversation"}),
    Form({"prompt": "question"} | _MATCHING, is_last_resort=True),
    Form({"prompt": "prompt"} | _POSITIVE, is_last_resort=True),
    Form({"prompt": "question"} | _POSITIVE, is_last_resort=True),
    Form(_POSITIVE, is_last_resort=True, takes_lone_replies=True),
    Form({"prompt": "input", "response": "output"}, is_last_resort=True),
)
_PROMPT_FORMS = (
    Form({"prompt": "prompt"}),
    Form({"text": "text"}),
    Form({"messages": "messages"}),
    Form({"sections": "sections"}),
    Form({"sentences": "sentences"}),
    Form({"instruction": "instruction"}, _ALPACA_INPUT),
    Form({"messages": "conversations"}),
    Form({"messages": "conversation"}),
    Form({"prompt": "question"}, is_last_resort=True),
    Form({"prompt": "input"}, is_last_resort=True),
)
# Where flags name one half of an exchange, the other half has one of these usual names.
_USUAL_PROMPTS = (
    Form({"prompt": "prompt"}),
    Form({"instruction": "instruction"}, _ALPACA_INPUT),
    Form({"prompt": "conversations"}),
    Form({"prompt": "question"}),
    Form({"prompt": "input"}),
)
_USUAL_REPLIES = (
    {"response": "response"},
    _CHOSEN,
    {"response": "completion"},
    {"response": "output"},
    _MATCHING,
    _POSITIVE,
)


def _forms_with(named: dict[str, str]) -> Iterator[Form]:
    """The forms of an exchange in which flags have `named` the columns of some roles."""
    prompts: Iterable[Form] = _USUAL_PROMPTS
    if "prompt" in named:
        prompts = [Form({"prompt": named["prompt"]})]

    named_replies = {role: name for role, name in named.items() if role != "prompt"}
    replies: Iterable[dict[str, str]] = _USUAL_REPLIES
    if "response" in named_replies:
        replies = [named_replies]
    elif named_replies:
        replies = [_CHOSEN | named_replies]

    for reply, prompt in product(replies, prompts):
        if set(prompt.required.values()).isdisjoint(reply.values()):
            yield Form(prompt.required | reply, prompt.optional)
    if "prompt" not in named and "response" not in named:
        yield Form(_CHOSEN | named_replies, takes_lone_replies=True)


def _forms_for(settings: ReadSettings) -> tuple[Form, ...]:
    """The forms that rows may have under these settings, in the order in which they are tried."""
    if settings.text_column != "text":
        return (Form({"text": settings.text_column}),)
    if isinstance(settings, PromptSettings):
        if settings.prompt_column:
            return (Form({"prompt": settings.prompt_column}),)
        return _PROMPT_FORMS
    if settings.exchange_columns:
        return tuple(_forms_with(settings.exchange_columns))
    return _FORMS


def column_key(name: object) -> str:
    """A column's name, without the case, outer spaces and BOM that make no difference to it."""
    return str(name).lstrip("\ufeff").strip().casefold()


def _find(path: str, names: Sequence[str]) -> str | None:
    """The name that a path starts with. Case and outer spaces don't matter, but an exact name wins."""
    matches = [name for name in names if name == path]
    if not matches:
        key = column_key(path)
        matches = [name for name in names if column_key(name) == key]
    if len(matches) > 1:
        raise BadRow(f"{len(matches)} columns are named {path!r}. Rename all but one")
    if matches:
        return matches[0]
    if "." in path:
        return _find(path.rpartition(".")[0], names)
    return None


def _find_all(paths: dict[str, str], names: Sequence[str]) -> dict[str, Column]:
    """The column of each role that has one among `names`."""
    columns = {}
    for role, path in paths.items():
        name = _find(path, names)
        if name is not None:
            columns[role] = Column(name, path)
    return columns


def _other_columns(form: Form, names: Sequence[str], settings: ReadSettings) -> dict[str, Column]:
    """The columns that a row of this form has beside its required ones."""
    paths = dict(form.optional)
    if form.required.keys().isdisjoint(_DOCUMENT_ROLES):
        paths.update({role: role for role in _AROUND_AN_EXCHANGE})
    # A flag may name a column such as `history` as the prompt. It is then nothing else.
    taken = {column_key(path) for path in settings.exchange_columns.values()}
    paths = {role: path for role, path in paths.items() if path not in taken}
    columns = _find_all(paths, names)

    if isinstance(settings, PromptSettings | LogSettings):
        columns.update(_find_all({"rules": "rules"}, names) or _find_all({"rules": "rule"}, names))
    columns.update(_find_all({"label": settings.label_column}, names))
    return columns


def _no_form(names: Sequence[str], settings: ReadSettings) -> BadRow:
    """The error for columns that make no form. It names the flag that would help."""
    shown = ", ".join(repr(name[:_NAME_CHARACTERS_SHOWN]) for name in names[:_NAMES_SHOWN]) or "none"
    named = settings.exchange_columns
    if isinstance(settings, PromptSettings):
        named = {role: path for role, path in named.items() if role == "prompt"}

    def lacks(what: str, flags: str) -> BadRow:
        return BadRow(f"there is no column {what}; the columns are {shown}. Name one with {flags}")

    for role, path in named.items():
        if _find(path, names) is None:
            return lacks(repr(path), f"--data.{role}_column")
    if "response" in named:
        return lacks("for the prompt", "--data.prompt_column")
    if "chosen" in named:
        return lacks("for the rejected side", "--data.rejected_column")
    if "rejected" in named:
        return lacks("for the chosen side", "--data.chosen_column")
    replies = "--data.response_column, or --data.chosen_column and --data.rejected_column"
    if "prompt" in named:
        return lacks("for the reply", replies)
    if settings.text_column == settings.label_column:
        return lacks(repr(settings.text_column), "--data.label_column")
    if settings.text_column != "text":
        return lacks(repr(settings.text_column), "--data.text_column")
    if isinstance(settings, PromptSettings):
        return lacks("'text'", "--data.text_column or --data.prompt_column")
    return lacks("'text'", f"--data.text_column. For an exchange, give --data.prompt_column with {replies}")


def match_form(names: Iterable[str], settings: ReadSettings) -> Match:
    """The first form that columns of these names make. It raises BadRow if they make none."""
    return _match_form(tuple(names), settings)


@lru_cache(maxsize=32)  # It is asked for each row, and a file's rows mostly have the same columns.
def _match_form(names: Sequence[str], settings: ReadSettings) -> Match:
    for form in _forms_for(settings):
        columns = _find_all(form.required, names)
        if len(columns) == len(form.required):
            return Match(form, columns | _other_columns(form, names, settings))
    raise _no_form(names, settings)


def needed_columns(names: Iterable[str], settings: ReadSettings) -> dict[str, str]:
    """The name of the column that each role is read from. It raises BadRow if the names make no form."""
    return {role: column.name for role, column in match_form(names, settings).columns.items()}


def is_surely_data(names: Iterable[str], settings: ReadSettings) -> bool:
    """Whether columns of these names make a form that is no last resort."""
    try:
        return not match_form(names, settings).form.is_last_resort
    except BadRow:
        return False


def value_at(row: Mapping[str, Any], column: Column, is_required: bool) -> Any:
    """A row's value in a column, or in the field that a dotted path reaches. A number is an index into a list."""
    value = row[column.name]
    steps_in_name = column.name.count(".") + 1
    for step in column.path.split(".")[steps_in_name:]:
        fields = value
        if isinstance(value, list):
            fields = {str(index): item for index, item in enumerate(value)}
        name = _find(step, list(fields)) if isinstance(fields, Mapping) else None
        if name is not None:
            value = fields[name]
            continue
        if value is None or not is_required:
            return None
        known = "none"
        if isinstance(fields, Mapping):
            known = ", ".join(map(repr, list(fields)[:_NAMES_SHOWN]))
        raise BadRow(f"there is no field {step!r} of {column.path!r}; it has {known}")
    return value
