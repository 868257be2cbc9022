"""Continuous batching. Each job is an ordinary call of `generate`, which gives way to the others after each token.

Jobs are greenlets on one thread, so guides need no locks. Each round, the steps that they wait for go through the LM in
one pass, whatever their vectors and adapters. A job whose step is its own, as under PPLM or hooks, takes it in its
turn.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Condition, Event
from typing import Any

import torch
from greenlet import greenlet
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from steerlet.lm.attention import running
from steerlet.lm.decoding import Rows, step_together
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.hooks import hooks_since
from steerlet.models.devices import selected


class ShuttingDown(Exception):
    pass


@dataclass(eq=False)
class Job:
    """`work` runs on the engine's thread, as does `end`, which is then given what went wrong, if anything did.

    Attributes:
        dropped: Once it is set, no one waits for the job.
        bytes: An estimate of the memory that it will take. One that takes none never waits for room.
    """

    work: Callable[[], Any]
    end: Callable[[BaseException | None], Any]
    dropped: Event = field(default_factory=Event)
    bytes: int = 0


class _Task(greenlet):
    """A job that has begun. Its hooks on the LM are off while it waits, or they would steer the other jobs."""

    def __init__(self, job: Job, model: Any) -> None:
        super().__init__(job.work)
        self.job, self.model, self.first_hook = job, model, RemovableHandle.next_id
        self.hooks: list[tuple[dict[int, Any], int]] = []
        self.step: tuple[Rows, Tensor] | None = None
        self.has_joined, self.looked_at = False, self.first_hook
        self.error: Exception | None = None

    def _own_hooks(self) -> list[tuple[dict[int, Any], int]]:
        if self.hooks or self.looked_at != RemovableHandle.next_id:
            self.hooks, self.looked_at = hooks_since(self.model, self.first_hook), RemovableHandle.next_id
        return self.hooks

    def _wait(self) -> None:
        taken = [(table, key, table.pop(key)) for table, key in self._own_hooks()]
        has_gradients = torch.is_grad_enabled()
        try:
            self.parent.switch()  # type: ignore[union-attr]
        finally:
            torch.set_grad_enabled(has_gradients)
            for table, key, hook in taken:
                table[key] = hook

    def join(self, rows: Rows, tokens: Tensor) -> bool:
        """Whether the step has been taken, with those of other jobs."""
        is_plain = not (torch.is_inference_mode_enabled() or torch.is_autocast_enabled(tokens.device.type))
        if not is_plain or rows.forward.model is not self.model or self._own_hooks():
            return False
        self.step, self.has_joined = (rows, tokens), True
        self._wait()
        return True

    def end_turn(self) -> None:
        if not self.has_joined:
            self._wait()
        self.has_joined = False

    def resume(self) -> None:
        error, self.error, self.step = self.error, None, None
        self.looked_at, running.scheduler = RemovableHandle.next_id, self
        torch.set_grad_enabled(True)
        try:
            self.throw() if self.job.dropped.is_set() else self.throw(error) if error else self.switch()
        except BaseException as failure:  # Not even a guide's `exit()` may end the engine.
            return self.job.end(failure)
        finally:
            running.scheduler = None
        if self.dead:
            self.job.end(None)


class Engine:
    """At most `most_jobs` are under way, or fewer where memory is short. The others start in the order they came.

    Jobs that take no memory, such as checking a request, have a queue of their own, so that a refusal never waits.
    """

    def __init__(self, lm: FrozenLM, most_jobs: int) -> None:
        self.lm, self.most_jobs = lm, most_jobs
        self.weightless: deque[Job] = deque()
        self.waiting: deque[Job] = deque()
        self.tasks: list[_Task] = []
        self.changed, self.is_open = Condition(), True

    def submit(self, job: Job) -> None:
        with self.changed:
            if not self.is_open:
                return job.end(ShuttingDown())
            queue = self.waiting if job.bytes else self.weightless
            queue.append(job)
            self.changed.notify()

    def stop(self) -> None:
        """Each job that is left ends with `ShuttingDown`."""
        with self.changed:
            self.is_open = False
            self.changed.notify()

    def _next(self) -> Job | None:
        with self.changed:
            if not self.waiting:
                return None
            job = self.waiting[0]
            is_full = len(self.tasks) >= self.most_jobs
            needs_room = self.tasks and not job.dropped.is_set()
            if needs_room and (is_full or not self.lm.footprint.fits(job.bytes, self.lm.device)):
                return None
            return self.waiting.popleft()

    def _resume(self, task: _Task) -> None:
        task.resume()
        self.tasks += [] if task.dead else [task]

    def _round(self) -> None:
        tasks, self.tasks = self.tasks, []
        for task in tasks:
            self._resume(task)
        # Each loop takes only the jobs that were there as it began, or a stream of them would starve those under way.
        for _ in range(len(self.weightless)):
            self._resume(_Task(self.weightless.popleft(), self.lm.model))
        for _ in range(len(self.waiting)):
            if job := self._next():
                self._resume(_Task(job, self.lm.model))
        if stepping := [task for task in self.tasks if task.step]:
            try:
                with torch.no_grad():
                    step_together([task.step for task in stepping if task.step])
            except Exception as error:
                for task in stepping:
                    task.error = error

    def run(self) -> None:
        """Until `stop`, on the thread that loaded the LM: a second pool of OpenMP threads would halve the speed."""
        with selected(self.lm.device):
            while self.is_open:
                with self.changed:
                    self.changed.wait_for(lambda: self.weightless or self.waiting or self.tasks or not self.is_open)
                self._round()
            for task in self.tasks:
                task.error = ShuttingDown()
                task.resume()
            for job in (*self.weightless, *self.waiting):
                job.end(ShuttingDown())
