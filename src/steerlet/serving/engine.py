"""Continuous batching. Each job is an ordinary call of `generate`, which gives way to the others after each token.

Jobs are greenlets on one thread, so guides need no locks. Each round, the steps that they wait for go through the LM in
one pass, whatever their vectors and adapters. A job whose step is its own, as under PPLM or hooks, takes it in its
turn.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Condition, Event
from typing import Any, NamedTuple

import torch
from greenlet import greenlet
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from steerlet.lm.decoding import Rows, turns
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.hooks import hooks_since
from steerlet.lm.joint_steps import JointSteps, Step
from steerlet.models.devices import selected


class ShuttingDown(Exception):
    """The error with which a job ends if the engine stops first."""


class _Hook(NamedTuple):
    """A hook on the LM: the table of its module, its id there, and its function."""

    table: dict[int, Any]
    key: int
    function: Callable[..., Any]


@dataclass(eq=False)
class EngineJob:
    """A piece of work for the engine's thread.

    Attributes:
        end: It is called on that thread after `work`, with what went wrong, if anything did.
        dropped: Once it is set, no one waits for the job.
        bytes: An estimate of the memory that it will take. One that takes none never waits for room.
    """

    work: Callable[[], Any]
    end: Callable[[BaseException | None], Any]
    dropped: Event = field(default_factory=Event)
    bytes: int = 0


class _Task(greenlet):
    """A job that has begun. Its hooks on the LM are off while it waits, or they would steer the other jobs.

    Attributes:
        first_hook: The id of the first hook that can be its own.
        searched_at: What the next hook's id was when it last looked for its hooks, or last resumed.
        step: The step that it waits for.
        has_joined: Whether it has already given way, for a shared step, since its last token.
        error: What is to be raised in it when it resumes.
    """

    def __init__(self, job: EngineJob, model: Any) -> None:
        super().__init__(job.work)
        self.job = job
        self.model = model
        self.first_hook = RemovableHandle.next_id
        self.searched_at = self.first_hook
        self.hooks: list[tuple[dict[int, Any], int]] = []
        self.step: Step | None = None
        self.has_joined = False
        self.error: Exception | None = None

    def _own_hooks(self) -> list[tuple[dict[int, Any], int]]:
        """Each one's table and id. The search goes through every module, so it is skipped where it can find none."""
        if self.hooks or self.searched_at != RemovableHandle.next_id:
            self.hooks = hooks_since(self.model, self.first_hook)
            self.searched_at = RemovableHandle.next_id
        return self.hooks

    def _wait(self) -> None:
        """Give way to the engine, until the next round."""
        removed = [_Hook(table, key, table.pop(key)) for table, key in self._own_hooks()]
        has_gradients = torch.is_grad_enabled()  # It is the thread's setting, which other jobs change.
        try:
            self.parent.switch()  # type: ignore[union-attr]
        finally:
            torch.set_grad_enabled(has_gradients)
            for hook in removed:
                hook.table[hook.key] = hook.function

    def join(self, batch: Rows, tokens: Tensor) -> bool:
        """Wait for a step that is shared with other jobs, and say whether it was taken."""
        is_in_mode = torch.is_inference_mode_enabled() or torch.is_autocast_enabled(tokens.device.type)
        if is_in_mode or batch.forward.model is not self.model or self._own_hooks():
            return False
        self.step = Step(batch, tokens)
        self.has_joined = True
        self._wait()
        return True

    def end_turn(self) -> None:
        """Give way to the other jobs, unless `join` just did."""
        if not self.has_joined:
            self._wait()
        self.has_joined = False

    def resume(self) -> None:
        """Run the job until it next waits, or ends."""
        error = self.error
        self.error = None
        self.step = None
        self.searched_at = RemovableHandle.next_id
        turns.scheduler = self
        torch.set_grad_enabled(True)
        try:
            if self.job.dropped.is_set():
                self.throw()  # GreenletExit, which unwinds it quietly
            elif error:
                self.throw(error)
            else:
                self.switch()
        except BaseException as failure:  # Not even a guide's `exit()` may end the engine.
            self.job.end(failure)
            return
        finally:
            turns.scheduler = None
        if self.dead:
            self.job.end(None)


class Engine:
    """Runs jobs in rounds of one token each.

    At most `most_jobs` are under way, or fewer where memory is short. The others start in the order they came. Jobs
    that take no memory, such as checking a request, have a queue of their own, so that a refusal never waits.
    """

    def __init__(self, lm: FrozenLM, most_jobs: int) -> None:
        self.lm = lm
        self.most_jobs = most_jobs
        self.weightless: deque[EngineJob] = deque()
        self.waiting: deque[EngineJob] = deque()
        self.tasks: list[_Task] = []
        self.joint_steps = JointSteps()
        self.changed = Condition()
        self.is_open = True

    def submit(self, job: EngineJob) -> None:
        """Queue a job, from any thread."""
        with self.changed:
            if not self.is_open:
                job.end(ShuttingDown())
                return
            queue = self.waiting if job.bytes else self.weightless
            queue.append(job)
            self.changed.notify()

    def stop(self) -> None:
        """Make `run` return. Each job that is left ends with `ShuttingDown`."""
        with self.changed:
            self.is_open = False
            self.changed.notify()

    def run(self) -> None:
        """Work until `stop`. Call it on the thread that loaded the LM: a second OpenMP pool would halve the speed."""
        with selected(self.lm.device):
            while self.is_open:
                with self.changed:
                    self.changed.wait_for(self._has_work)
                self._round()
            for task in self.tasks:
                task.error = ShuttingDown()
                task.resume()
            for job in (*self.weightless, *self.waiting):
                job.end(ShuttingDown())

    def _has_work(self) -> bool:
        return bool(self.weightless or self.waiting or self.tasks) or not self.is_open

    def _round(self) -> None:
        """Give each job under way its turn, start new ones, and take the steps that they all wait for."""
        under_way = self.tasks
        self.tasks = []
        for task in under_way:
            self._resume(task)
        # Each loop takes only the jobs that were there as it began, or a stream of them would starve those under way.
        for _ in range(len(self.weightless)):
            self._resume(_Task(self.weightless.popleft(), self.lm.model))
        for _ in range(len(self.waiting)):
            job = self._next_to_start()
            if job is None:
                break
            self._resume(_Task(job, self.lm.model))
        self._take_steps()

    def _resume(self, task: _Task) -> None:
        task.resume()
        if not task.dead:
            self.tasks.append(task)

    def _next_to_start(self) -> EngineJob | None:
        """The first job that waits, if there is room for it. One that is alone, or was dropped, needs none."""
        with self.changed:
            job = self.waiting[0]
            needs_room = self.tasks and not job.dropped.is_set()
            if needs_room and not self._has_room_for(job):
                return None
            return self.waiting.popleft()

    def _has_room_for(self, job: EngineJob) -> bool:
        if len(self.tasks) >= self.most_jobs:
            return False
        footprint = self.lm.footprint
        promised = self.joint_steps.slots_to_come * footprint.cached_per_token  # To the jobs under way
        return footprint.fits(job.bytes + promised, self.lm.device)

    def _take_steps(self) -> None:
        steps = [task.step for task in self.tasks if task.step]
        try:
            with torch.no_grad():
                self.joint_steps.take(steps)
        except Exception as error:
            for task in self.tasks:
                if task.step:
                    task.error = error
