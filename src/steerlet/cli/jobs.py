"""A batch of prompts whose samples go to a JSONL file, and that can be stopped and continued.

The file itself says how far the job has come. Beside it lies a digest of the prompts, settings and weights, so that no
other job's samples are added to it.
"""

import json
import re
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from steerlet.console import notice
from steerlet.errors import SteerletError, UserError, first_line
from steerlet.keys import digest
from steerlet.storage import exclusively, write_json


def _shard(text: str, count: int) -> range:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise UserError(f"--shard is {text!r}. Give I/N, with I from 1 to N, such as 2/8.")
    return range((int(found[1]) - 1) * count // int(found[2]), int(found[1]) * count // int(found[2]))


class Job:
    """`rows` are the places of the prompts that are still to be written."""

    def __init__(self, prompts: list[Any], arguments: dict[str, Any], shard: str, path: Path | None) -> None:
        self.rows, self.path, self.samples = _shard(shard, len(prompts)), path, arguments["samples"]
        settings = {**arguments, "pplm": asdict(arguments["pplm"]), "batch_size": None, "compile": None}
        settings.update({"server": True} if settings.pop("server", None) else {})  # It may move.
        settings["ban"] = [one.words for one in arguments.get("ban", ())]
        self.record = {"job": digest([[x if isinstance(x, str) else asdict(x) for x in prompts], settings, shard])}
        self.stack, self.written, self.kept_bytes = ExitStack(), 0, 0

    def __enter__(self) -> Self:
        if self.path:
            self.sidecar = self.path.with_name(f"{self.path.name}.job")
            with ExitStack() as stack:
                stack.enter_context(exclusively(self.path))
                try:
                    self._find_place(self.path)
                except OSError as error:
                    raise UserError(f"{self.path} cannot be used: {first_line(error)}. Give another --out.") from None
                self.stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _find_place(self, path: Path) -> None:
        if not path.exists() or not path.stat().st_size:
            return
        try:
            before = dict(json.loads(self.sidecar.read_bytes()))
        except (OSError, ValueError, TypeError):
            before = {}
        if before.get("job") != self.record["job"]:
            raise UserError(f"{path} holds something else than this job's samples. Give another --out.")
        self.record, done, size = before, 0, 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                size += len(line)
                if line.endswith(b"\n") and number % self.samples == 0:
                    done, self.kept_bytes = done + 1, size
        notice(f"{path} has the samples of {done:,} of {len(self.rows):,} prompts.")
        self.rows = self.rows[done:]

    def begin(self, found: dict[str, Any]) -> None:
        """`found` are the generator's fingerprints. What a kill left of an unfinished prompt is dropped."""
        if self.path:
            if self.record.setdefault("guides", digest(found)) != digest(found):
                raise UserError(f"a guide or the LM has changed since {self.path} was begun. Give another --out.")
            write_json(self.sidecar, self.record)
            self.file = self.stack.enter_context(self.path.open("ab", buffering=0))
            self.file.truncate(self.kept_bytes)

    def add(self, sample: dict[str, Any]) -> None:
        line = (json.dumps({"row": self.rows.start + self.written // self.samples, **sample}) + "\n").encode()
        try:
            while line:
                line = line[self.file.write(line) :]
        except OSError as error:
            told = f"could not write {self.path}: {first_line(error)}. Free some space, and run the same command."
            raise SteerletError(told) from None
        self.written += 1
