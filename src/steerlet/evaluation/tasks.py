"""Closed tasks whose answers code can mark: facts, arithmetic, JSON with given keys, and Python functions."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from steerlet import spacing
from steerlet.evaluation.code import first_function, first_json_object
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt, conversation, in_chat, in_plain

#: A row of data/everyday_sets/tasks.jsonl
Task = Mapping[str, Any]
#: For each kind of task: what a verdict calls them, and an answer's room as a multiple of `reply_tokens`
NOUNS = {"facts": "facts", "arithmetic": "sums", "json": "JSON objects", "python": "Python functions"}
_ROOM = {"facts": 0.5, "arithmetic": 1, "json": 1, "python": 2}
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def _has_number(reply: str, number: int) -> bool:
    return any(float(found.replace(",", "")) == number for found in _NUMBER.findall(reply))


def _has_keys(reply: str, keys: list[str]) -> bool:
    found = first_json_object(reply)
    return found is not None and all(key in found for key in keys)


def _defines_function(reply: str, task: Task) -> bool:
    """It has the name and the arguments that were asked for, returns a value, and its code holds every pattern."""
    function = first_function(reply, task["function"])
    if function is None or len(function.args.args) != task["arguments"]:
        return False
    if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
        return False
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    code = "\n".join(map(ast.unparse, statements))  # With even spacing, and no comments
    return all(re.search(pattern, code, re.DOTALL) for pattern in task["patterns"])


def is_right(task: Task, reply: str) -> bool:
    if task["kind"] == "facts":
        return spacing.any_whole(task["answers"]).search(reply) is not None
    if task["kind"] == "arithmetic":
        return _has_number(reply, task["number"])
    if task["kind"] == "json":
        return _has_keys(reply, task["keys"])
    return _defines_function(reply, task)


def asking(generator: Generator, question: str) -> Prompt:
    """A question as a user's turn, or for a base LM as a text to continue."""
    tokens = generator.lm.tokens
    if not generator.is_chat([""]):
        return in_plain(tokens, f"Question: {question}\nAnswer:")
    options = generator.options
    return in_chat(tokens, conversation(question, options.system, options.chat_template_kwargs), thinks=False)


def fits(generator: Generator, task: Task) -> bool:
    """Whether the LM's context holds it, and a token of an answer."""
    return generator.room_after([asking(generator, task["prompt"])]) >= 1


def greedy_answers(generator: Generator, tasks: Sequence[Task], reply_tokens: int) -> list[str]:
    """Each answer takes the likeliest tokens, so where two arms differ, it is not by the luck of a draw."""
    stop = generator.options.stop if generator.is_chat([""]) else "\nQuestion:"  # A base LM would ask its own next.
    answers = []
    for kind, group in groupby(tasks, key=lambda task: task["kind"]):
        prompts = [asking(generator, task["prompt"]) for task in group]
        tokens = int(min(math.ceil(_ROOM[kind] * reply_tokens), generator.room_after(prompts)))
        greedy = generator.with_options(greedy=True, samples=1, max_new_tokens=tokens, stop=stop)
        answers += [sample.answer for sample in greedy.generate_encoded(prompts)]
    return answers
