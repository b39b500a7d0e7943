"""Fails the jobs that were on their way to this worker when a job that they need failed.

The scheduler would treat them as submitted after the failure, and run them.
"""

from collections.abc import Callable, Iterable, Sequence

from aiogpu import DependencyError
from aiogpu.protocol.bodies import Array, Job


class FailedWrites(dict[str, int]):
    """A map from a data id to the call that failed to write it, kept until the front acknowledges that failure."""

    def __init__(self, written_data: Callable[[Job], Iterable[str]]) -> None:
        self._written_data = written_data
        self._by_call: dict[int, list[str]] = {}

    def add(self, call: int, jobs: Sequence[Job]) -> None:
        """Marks the data that a failed call was to write.

        `jobs` are the one that it submitted, or its replay's steps.
        """
        for job in jobs:
            for identifier in self._written_data(job):
                self[identifier] = call
                self._by_call.setdefault(call, []).append(identifier)

    def clear_call(self, call: int) -> None:
        for identifier in self._by_call.pop(call, ()):
            if self.get(identifier) == call:
                del self[identifier]

    def check(self, jobs: Sequence[Job], inputs: Iterable[object] = ()) -> None:
        """Raises if the jobs use data whose write failed.

        What they would have written is tainted under that first failure, or else a steady stream would fail for ever.
        """
        for argument in (*inputs, *(each for job in jobs for each in job.args + job.uses)):
            if type(argument) is Array and argument.data is not None and argument.data in self:
                self.add(self[argument.data], jobs)
                raise DependencyError("it needs data from an earlier job that failed or was cancelled")
