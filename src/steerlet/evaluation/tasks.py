"""Closed tasks whose answers code can mark: facts, arithmetic, JSON with given keys, and Python functions."""

import ast
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any

from steerlet import spacing
from steerlet.evaluation.code import first_function, first_json_object
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt, conversation, in_chat, in_plain

#: A row of data/everyday_sets/tasks.jsonl
Task = Mapping[str, Any]
#: What a verdict calls each kind of task
NOUNS = {"facts": "facts", "arithmetic": "sums", "json": "JSON objects", "python": "Python functions"}
#: An answer's room, as a multiple of `reply_tokens`
_ROOM = {"facts": 0.5, "arithmetic": 1, "json": 1, "python": 2}
_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def _has_number(reply: str, number: int) -> bool:
    return any(float(digits.replace(",", "")) == number for digits in _NUMBER.findall(reply))


def _has_keys(reply: str, keys: list[str]) -> bool:
    parsed = first_json_object(reply)
    return parsed is not None and all(key in parsed for key in keys)


def _defines_function(reply: str, task: Task) -> bool:
    """Whether the reply's function has the task's name and arguments, returns a value, and holds every pattern."""
    function = first_function(reply, task["function"])
    if function is None or len(function.args.args) != task["arguments"]:
        return False
    if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function)):
        return False
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    code = "\n".join(map(ast.unparse, statements))  # With even spacing, and no comments
    return all(re.search(pattern, code, re.DOTALL) for pattern in task["patterns"])


def is_right(task: Task, reply: str) -> bool:
    """Whether a reply solves a task."""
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


def way_of_asking(generator: Generator) -> Hashable:
    """A key that two generators share only if `asking` gives them the same prompts."""
    options = generator.options
    return generator.lm.tokens, generator.is_chat([""]), options.system, repr(options.chat_template_kwargs)


class ClosedTasks:
    """Those of some `tasks` for which the plain LM's context has room. They are encoded once for each way of asking."""

    def __init__(self, tasks: Sequence[Task], plain: Generator) -> None:
        self.tasks = []
        prompts = []
        for task in tasks:
            prompt = asking(plain, task["prompt"])
            if plain.room_after([prompt]) >= 1:
                self.tasks.append(task)
                prompts.append(prompt)
        self._prompts = {way_of_asking(plain): prompts}

    def _prompts_for(self, generator: Generator) -> list[Prompt]:
        key = way_of_asking(generator)
        if key not in self._prompts:
            self._prompts[key] = [asking(generator, task["prompt"]) for task in self.tasks]
        return self._prompts[key]

    def fit(self, generator: Generator) -> bool:
        """Whether the generator's context holds every task, and a token of an answer."""
        return not self.tasks or generator.room_after(self._prompts_for(generator)) >= 1

    def greedy_answers(self, generator: Generator, reply_tokens: int) -> list[str]:
        """Each task's answer. It takes the likeliest tokens, so where two arms differ, it is not by a draw's luck."""
        stop = generator.options.stop
        if not generator.is_chat([""]):
            stop = "\nQuestion:"  # A base LM would ask its own next.
        answers = []
        pairs = zip(self.tasks, self._prompts_for(generator), strict=True)
        for kind, group in groupby(pairs, key=lambda pair: pair[0]["kind"]):
            prompts = [prompt for _, prompt in group]
            wanted_tokens = math.ceil(_ROOM[kind] * reply_tokens)
            tokens = int(min(wanted_tokens, generator.room_after(prompts)))
            greedy = generator.with_options(greedy=True, samples=1, max_new_tokens=tokens, stop=stop)
            answers += [sample.answer for sample in greedy.generate_encoded(prompts)]
        return answers

    def are_right(self, replies: Sequence[str]) -> list[bool]:
        return [is_right(task, reply) for task, reply in zip(self.tasks, replies, strict=True)]
