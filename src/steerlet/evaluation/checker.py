"""Whether replies keep a user's rules."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from steerlet import spacing
from steerlet.data.rules import Check, Rule
from steerlet.errors import UserError, first_line
from steerlet.evaluation.code import code_blocks, is_json, is_python
from steerlet.evaluation.judges import label_hits
from steerlet.imports import import_object

_PARSERS = {"json": is_json, "python": is_python}


def _bare_words(text: str) -> str:
    """A text's words in lower case, with one space between them and no punctuation."""
    return " ".join(re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()))


def says(reply: str, say: str) -> bool:
    """Whether the reply holds those words in that order, in any letter case, and with any punctuation."""
    words = _bare_words(say)
    if not words:
        return say in reply
    return spacing.any_whole([words]).search(_bare_words(reply)) is not None


def _has_form(reply: str, check: Check) -> bool:
    """Whether a reply passes the parts of a check that need no model and no code of the user's."""
    words = len(spacing.words(reply))
    if check.max_words and words > check.max_words:
        return False
    if check.min_words and words < check.min_words:
        return False
    if check.matches and not re.search(check.matches, reply):
        return False
    if check.not_matches and re.search(check.not_matches, reply):
        return False
    if check.parses:
        parses = _PARSERS[check.parses]
        return parses(reply) or all(map(parses, code_blocks(reply)))
    return True


def require_trust(rules: Sequence[Rule], trust_remote_code: bool) -> None:
    """Refuse rules that would run code, unless that is trusted. A file of rules may come from anyone."""
    for rule in rules:
        if rule.check and rule.check.function and not trust_remote_code:
            raise UserError(
                f"the rule {rule.name!r} is checked by {rule.check.function}. If you trust that code, turn on "
                "trust_remote_code."
            )


class Checker:
    """The judge of a user's rules. It loads the classifiers and the functions that they name."""

    def __init__(self, rules: Sequence[Rule], device: str | None = None, trust_remote_code: bool = False) -> None:
        require_trust(rules, trust_remote_code)
        self.rules = rules
        self.judges: dict[str, Callable[[list[str]], list[bool]]] = {}
        self.functions: dict[str, Callable[[str, str], object]] = {}
        checks = [rule.check for rule in rules if rule.check]
        for check in checks:
            if check.function:
                self.functions[check.function] = import_object(check.function)
            if check.judge and check.judge not in self.judges:
                model, _, label = check.judge.rpartition(":")
                self.judges[check.judge] = label_hits(model, label, device)

    def _call(self, function: str, request: str, reply: str) -> bool:
        """What a user's function says of a reply."""
        try:
            result = self.functions[function](request, reply)
        except Exception as error:
            raise UserError(f"{function}(prompt, text) raised {type(error).__name__}: {first_line(error)}") from error
        if result is None or isinstance(result, str):
            raise UserError(f"{function}(prompt, text) gave {result!r:.40}, and must give True or False.")
        return bool(result)

    def holds(self, rule: Rule, requests: Sequence[str], replies: Sequence[str]) -> list[bool]:
        """For each reply, whether it has the rule's behaviour. An empty one has none, however brief it is."""
        check = Check() if rule.check is None else rule.check
        texts = [reply.strip() for reply in replies]
        have_label = [True] * len(texts)
        if check.judge and texts:
            have_label = self.judges[check.judge](texts)
        results = []
        for request, text, has_label in zip(requests, texts, have_label, strict=True):
            passes = has_label and bool(text) and _has_form(text, check)
            if passes and rule.say:
                passes = says(text, rule.say)
            if passes and check.function:
                passes = self._call(check.function, request, text)
            results.append(passes)
        return results
