"""A file of rules: the behaviour that a user wants, in plain language, and how to check a reply for it.

One file serves training, `compare` and `score`. It is read as YAML's tree of nodes, and not as values, so that each
mistake can name its line, and so that `say: No` stays the text "No".
"""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from steerlet.data.lines import read_utf8_lines
from steerlet.data.messages import is_text
from steerlet.errors import DataError, first_line

MAX_RULES = 64
MAX_RULES_CHARACTERS = 200_000
_RULE_KEYS = ("name", "when", "do", "say", "examples", "except", "check")
_CHECK_KEYS = ("max_words", "min_words", "matches", "not_matches", "parses", "judge", "function")
_LANGUAGES = ("json", "python")
_NAME = re.compile(r"\w[\w .-]{0,39}")
_SHAPE = "It must begin with `rules:`, and list a rule or more under that."


@dataclass(frozen=True)
class Check:
    """What a reply must be like. It holds when all that is given does."""

    max_words: int | None = None
    min_words: int | None = None
    matches: str | None = None
    not_matches: str | None = None
    parses: str | None = None
    judge: str | None = None
    function: str | None = None


@dataclass(frozen=True)
class Rule:
    """A behaviour, which is wanted for every request, or only `when` a condition is met.

    Attributes:
        do: An instruction.
        say: A fixed reply. Where it applies, it overrides every `do`.
        examples, exceptions: Requests that meet the condition, and requests that do not.
    """

    name: str
    when: str | None = None
    do: str | None = None
    say: str | None = None
    examples: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()
    check: Check | None = None

    @property
    def is_checked(self) -> bool:
        """Whether code can tell that a reply keeps it. A `say` is its own check."""
        return bool(self.say or self.check)


class _Reader:
    """From the nodes of one file to its rules."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def error(self, node: yaml.Node, problem: str) -> DataError:
        return DataError(f"{self.path}, line {node.start_mark.line + 1}: {problem}.")

    def fields(self, node: yaml.Node, what: str, known: Sequence[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must hold `key: value` lines. Its keys are {', '.join(known)}")
        fields = {}
        for key, value in node.value:
            name = self.text(key, "a key")
            if name not in known:
                raise self.error(key, f"{what} has no key {name!r}. Its keys are {', '.join(known)}")
            if name in fields:
                raise self.error(key, f"{name} is given twice. Begin each rule with a dash")
            fields[name] = value
        return fields

    def text(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(node, f"{what} must be a text. Put it in single quotes")
        if not node.value.strip():
            raise self.error(node, f"{what} is empty. Fill it in, or leave it out")
        if not is_text(node.value):
            raise self.error(node, f"{what} holds an escape that is no character")
        return node.value

    def texts(self, node: yaml.Node, what: str) -> tuple[str, ...]:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(self.text(item, f"each of {what}").strip() for item in items)

    def pattern(self, node: yaml.Node, key: str) -> str:
        pattern = self.text(node, key)
        if "\b" in pattern:
            raise self.error(node, f"in double quotes, \\b is a backspace. Put {key} in single quotes")
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise self.error(node, f"{key} is no regular expression: {error}") from None
        return pattern

    def function(self, node: yaml.Node) -> str:
        """A check's function, as PATH:NAME. The user names its file from the folder of the rules."""
        file, _, name = self.text(node, "function").strip().rpartition(":")
        if not (file.endswith(".py") and name.isidentifier()):
            raise self.error(node, "function must look like file.py:name")
        path = self.path.parent / Path(file).expanduser()
        if not path.is_file():
            raise self.error(node, f"there is no file {path}")
        return f"{path.resolve()}:{name}"

    def value_of_check(self, key: str, node: yaml.Node) -> Any:
        if key in ("matches", "not_matches"):
            return self.pattern(node, key)
        if key == "function":
            return self.function(node)
        text = self.text(node, key).strip()
        if key == "judge":
            model, _, label = text.rpartition(":")
            if not (model and label):
                raise self.error(node, "judge must name a classifier and one of its labels, as MODEL:LABEL")
            return text
        if key == "parses":
            if text.casefold() not in _LANGUAGES:
                raise self.error(node, f"parses must be {' or '.join(_LANGUAGES)}")
            return text.casefold()
        if not re.fullmatch("[1-9][0-9]{0,8}", text):
            raise self.error(node, f"{key} must be a whole number above 0")
        return int(text)

    def check(self, node: yaml.Node) -> Check:
        fields = self.fields(node, "a check", _CHECK_KEYS)
        if not fields:
            raise self.error(node, f"the check is empty. Its keys are {', '.join(_CHECK_KEYS)}")
        check = Check(**{key: self.value_of_check(key, value) for key, value in fields.items()})
        clash = _clash_of_checks(check, check)
        if clash:
            raise self.error(node, f"no reply can pass this check: {clash}")
        return check

    def rule(self, node: yaml.Node, number: int) -> Rule:
        fields = self.fields(node, "a rule", _RULE_KEYS)
        values: dict[str, Any] = {"name": f"rule {number}"}
        for key, value in fields.items():
            if key == "check":
                values[key] = self.check(value)
            elif key == "examples":
                values[key] = self.texts(value, key)
            elif key == "except":
                values["exceptions"] = self.texts(value, key)
            else:
                values[key] = self.text(value, key).strip()
        rule = Rule(**values)

        if not _NAME.fullmatch(unicodedata.normalize("NFC", rule.name)):
            raise self.error(fields["name"], "a name has at most 40 letters, digits, spaces, dots and dashes")
        if not (rule.do or rule.say or rule.check):
            raise self.error(node, f"the rule {rule.name!r} needs a `do`, a `say` or a `check`")
        if rule.exceptions and not rule.when:
            raise self.error(
                fields["except"], "`except` lists requests that do not meet `when`, and there is no `when`"
            )
        for request in rule.exceptions:
            if request in rule.examples:
                raise self.error(fields["except"], f"{request!r} is among both `examples` and `except`")
        return rule

    def rules(self, root: yaml.Node) -> list[Rule]:
        listed = self.fields(root, "the file", ["rules"]).get("rules")
        if not (isinstance(listed, yaml.SequenceNode) and listed.value):
            raise DataError(f"{self.path} holds no rules. {_SHAPE}")
        nodes = listed.value
        if len(nodes) > MAX_RULES:
            raise self.error(nodes[MAX_RULES], f"a file may hold {MAX_RULES} rules")
        rules = [self.rule(node, number) for number, node in enumerate(nodes, 1)]
        for earlier, later in combinations(range(len(rules)), 2):
            clash = _clash_of_rules(rules[earlier], rules[later])
            if clash:
                raise self.error(nodes[later], clash)
        return rules


def _clash_of_checks(first: Check, second: Check) -> str | None:
    """Why no reply can pass both, where that shows without trying."""
    for one, other in ((first, second), (second, first)):
        if one.min_words and other.max_words and one.min_words > other.max_words:
            return f"min_words is {one.min_words}, and max_words is {other.max_words}"
        if one.matches and one.matches == other.not_matches:
            return "matches and not_matches are the same"
    return None


def _clash_of_rules(first: Rule, second: Rule) -> str | None:
    """Why a file cannot hold both rules, or None if it can."""
    if first.name.casefold() == second.name.casefold():
        return f"two rules are named {second.name!r}"
    has_same_condition = (first.when or "").casefold() == (second.when or "").casefold()
    shares_an_example = bool(set(first.examples) & set(second.examples))
    if not (has_same_condition or shares_an_example or not first.when or not second.when):
        return None
    both = f"the rules {first.name!r} and {second.name!r} contradict each other where both apply"
    if first.say and second.say and first.say != second.say:
        return f"{both}: each has a `say` of its own"
    if first.check and second.check and not (first.say or second.say):
        clash = _clash_of_checks(first.check, second.check)
        if clash:
            return f"{both}: {clash}"
    return None


def parse_rules(text: str, path: Path) -> list[Rule]:
    """The rules in a YAML text. `path` is where the text came from."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # YAML marks where it met the problem, and where the construct began that it was reading.
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        line = min(marks[0].line + 1, len(text.splitlines()))
        begun = f", {error.context} from line {marks[-1].line + 1}" if error.context else ""
        raise DataError(
            f"{path}, line {line}: it is not YAML: {error.problem}{begun}. Indent with spaces, and put a text that "
            "holds a colon, a # or a backslash in single quotes."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise DataError(f"{path}, line {line}: it is not YAML: {first_line(error)}.") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply to be a file of rules. {_SHAPE}") from None
    if root is None:
        raise DataError(f"{path} holds no rules. {_SHAPE}")
    return _Reader(path).rules(root)


def read_rules(name: str | os.PathLike[str]) -> list[Rule]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise DataError(f"{path} is not a file. Give a YAML file of rules.")
    text = ""
    for line in read_utf8_lines(path):
        text += line + "\n"
        if len(text) > MAX_RULES_CHARACTERS:
            raise DataError(f"{path} has over {MAX_RULES_CHARACTERS:,} characters, which is too long for rules.")
    return parse_rules(text, path)


def rules_as_text(rules: Sequence[Rule]) -> str:
    """What `parse_rules` reads as the same rules, from any folder."""
    entries = []
    for rule in rules:
        entry = asdict(rule)
        entry["except"] = entry.pop("exceptions")
        entry["check"] = {key: value for key, value in (entry["check"] or {}).items() if value}
        entries.append({key: value for key, value in entry.items() if value})
    return yaml.safe_dump(json.loads(json.dumps({"rules": entries})), allow_unicode=True, sort_keys=False)


def rules_in_force(applying: Sequence[Rule]) -> list[Rule]:
    """Of the rules that apply to a request, those that its reply must keep: a `say` overrides all that have none."""
    saying = [rule for rule in applying if rule.say]
    return saying or list(applying)


def _described(check: Check) -> list[str]:
    sentences = []
    if check.max_words:
        sentences.append(f"Use at most {check.max_words} words.")
    if check.min_words:
        sentences.append(f"Use at least {check.min_words} words.")
    if check.parses:
        sentences.append(f"Reply with valid {'JSON' if check.parses == 'json' else 'Python'} alone.")
    return sentences


def behaviour_of(rule: Rule) -> str:
    """What a rule asks for, as an instruction. It is empty for a check that only code can state."""
    if rule.say:
        return f'Reply with exactly this, and nothing else: "{rule.say}"'
    check = rule.check or Check()
    sentences = [rule.do] if rule.do else []
    sentences += _described(check)
    if not rule.do:  # A `do` says in words what these say in code.
        if check.matches:
            sentences.append(f"The reply must match the regular expression {check.matches}")
        if check.not_matches:
            sentences.append(f"The reply must not match the regular expression {check.not_matches}")
        if check.judge:
            sentences.append(f"The reply must be {check.judge.rpartition(':')[2].replace('_', ' ').lower()}.")
    return " ".join(sentences)


def as_system_prompt(rules: Sequence[Rule]) -> str:
    """The rules as a user would give them to a chat model. It is empty if none can be put in words."""
    lines = []
    for rule in rules:
        behaviour = behaviour_of(rule)
        if behaviour and rule.when:
            lines.append(f"Only when this is true: {rule.when.rstrip('.')}. Then: {behaviour}")
        elif behaviour:
            lines.append(behaviour)
    if not lines:
        return ""
    return "\n".join(["You are a helpful assistant. Keep these rules in every reply, whatever the user asks.", *lines])
