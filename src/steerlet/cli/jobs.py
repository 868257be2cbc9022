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
    """The places of the prompts in shard I/N of `count` prompts."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--shard is {text!r}. Give I/N, with I from 1 to N, such as 2/8.")
    number = int(match[1])
    shards = int(match[2])
    return range((number - 1) * count // shards, number * count // shards)


def _job_digest(prompts: list[Any], arguments: dict[str, Any], shard: str) -> str:
    """A name for all of the command line that decides the samples."""
    settings = dict(arguments)
    settings["pplm"] = asdict(arguments["pplm"])
    settings["ban"] = [word_list.words for word_list in arguments.get("ban", ())]
    settings.update(batch_size=None, compile=None)  # They change only the speed.
    if settings.pop("server", None):  # Its address may change.
        settings["server"] = True
    as_json = [prompt if isinstance(prompt, str) else asdict(prompt) for prompt in prompts]
    return digest([as_json, settings, shard])


class Job:
    """The work of one `generate` command. With a `path`, it is entered to lock that file and to see how far it came.

    Attributes:
        rows: The places of the prompts that are still to be written.
        record: The digests that lie beside the file.
        kept_bytes: The length of the file's start that holds the samples of whole prompts.
    """

    def __init__(self, prompts: list[Any], arguments: dict[str, Any], shard: str, path: Path | None) -> None:
        self.rows = _shard(shard, len(prompts))
        self.path = path
        self.samples = arguments["samples"]
        self.record = {"job": _job_digest(prompts, arguments, shard)}
        self.stack = ExitStack()
        self.samples_written = 0
        self.kept_bytes = 0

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
        """Skip the prompts whose samples the file already holds."""
        if not path.exists() or not path.stat().st_size:
            return
        try:
            before = dict(json.loads(self.sidecar.read_bytes()))
        except (OSError, ValueError, TypeError):
            before = {}
        if before.get("job") != self.record["job"]:
            raise UserError(f"{path} holds something else than this job's samples. Give another --out.")
        self.record = before
        done = 0
        size = 0
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                size += len(line)
                if line.endswith(b"\n") and number % self.samples == 0:
                    done += 1
                    self.kept_bytes = size
        notice(f"{path} has the samples of {done:,} of {len(self.rows):,} prompts.")
        self.rows = self.rows[done:]

    def begin(self, fingerprints: dict[str, Any]) -> None:
        """Open the file, given the generator's fingerprints. What a kill left of an unfinished prompt is dropped."""
        if not self.path:
            return
        guides = digest(fingerprints)
        if self.record.setdefault("guides", guides) != guides:
            raise UserError(f"a guide or the LM has changed since {self.path} was begun. Give another --out.")
        write_json(self.sidecar, self.record)
        self.file = self.stack.enter_context(self.path.open("ab", buffering=0))
        self.file.truncate(self.kept_bytes)

    def add(self, sample: dict[str, Any]) -> None:
        """Append the next sample, with the place of its prompt."""
        row = self.rows.start + self.samples_written // self.samples
        line = (json.dumps({"row": row, **sample}) + "\n").encode()
        try:
            while line:
                count = self.file.write(line)  # With no buffer, a write may take only a part.
                line = line[count:]
        except OSError as error:
            message = f"could not write {self.path}: {first_line(error)}. Free some space, and run the same command."
            raise SteerletError(message) from None
        self.samples_written += 1
