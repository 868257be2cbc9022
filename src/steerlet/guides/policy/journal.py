"""A writer whose answers are kept on disk as they come, so that a run which is killed asks for none of them twice."""

import json
from collections.abc import Sequence
from pathlib import Path

from steerlet.console import progress
from steerlet.data.messages import Chat
from steerlet.generation.prompts import conversation
from steerlet.keys import digest
from steerlet.replies.writer import Answer, Writer
from steerlet.storage import write_json

#: So many answers are the most that a kill can lose.
_REQUESTS_AT_ONCE = 64


class Journal:
    """A writer's answers so far, as a file in `folder` for each batch. `name` keeps two writers' answers apart.

    A draw does not depend on that name, so a server gives the same answers at any address.
    """

    def __init__(self, writer: Writer, name: str, folder: Path, seed: int) -> None:
        self.writer = writer
        self.folder = folder / digest(name)
        self.seed = seed
        self.is_checked = False
        self.known: dict[str, Answer] = {}
        for path in sorted(self.folder.glob("*.json")):
            for key, answer in json.loads(path.read_bytes()).items():
                self.known[key] = Answer(*answer)

    def _keys(self, title: str, requests: Sequence[str | Chat], *settings: float) -> list[str]:
        """A key for each request. One that is made again gets another key, and so another answer."""
        keys: dict[str, None] = {}
        for request in requests:
            asked = digest([self.seed, title, conversation(request).turns, settings])
            copy = 0
            while f"{asked}-{copy}" in keys:
                copy += 1
            keys[f"{asked}-{copy}"] = None
        return list(keys)

    def answers(
        self, title: str, requests: Sequence[str | Chat], tokens: int, temperature: float = 1.0
    ) -> list[Answer]:
        """An answer for each request, from the disk or else from the writer. `title` labels the progress bar."""
        keys = self._keys(title, requests, tokens, temperature)
        missing = [place for place, key in enumerate(keys) if key not in self.known]
        if missing and not self.is_checked:
            self.writer.check()
            self.is_checked = True
        with progress(title, len(keys), done=len(keys) - len(missing), show=bool(missing)) as advance:
            for start in range(0, len(missing), _REQUESTS_AT_ONCE):
                places = missing[start : start + _REQUESTS_AT_ONCE]
                batch = [requests[place] for place in places]
                answers = self.writer.answers(batch, [("writer", keys[place]) for place in places], tokens, temperature)
                answered = {keys[place]: answer for place, answer in zip(places, answers, strict=True)}
                write_json(self.folder / f"{digest(list(answered))}.json", answered)
                self.known.update(answered)
                advance(len(places))
        return [self.known[key] for key in keys]
