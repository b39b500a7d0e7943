"""Jobs that were on their way here when the job that they need failed. The scheduler would take them for later ones."""

from collections.abc import Callable, Iterable, Sequence

from aiogpu import DependencyError
from aiogpu.protocol.bodies import Array, Job


class FailedWrites(dict[str, int]):
    """From the id of data to the call that failed to write it, until the front has heard of that failure."""

    def __init__(self, written_data: Callable[[Job], Iterable[str]]) -> None:
        self._written_data = written_data
        self._by_call: dict[int, list[str]] = {}

    def add(self, call: int, jobs: Sequence[Job]) -> None:
        """`jobs` are the one that it submitted, or the steps that it replayed."""
        for job in jobs:
            for identifier in self._written_data(job):
                self[identifier] = call
                self._by_call.setdefault(call, []).append(identifier)

    def clear_call(self, call: int) -> None:
        for identifier in self._by_call.pop(call, ()):
            if self.get(identifier) == call:
                del self[identifier]

    def check(self, jobs: Sequence[Job], inputs: Iterable[object] = ()) -> None:
        """What a refused call spoils is put down to the first failure. Else a steady stream would fail for ever."""
        for argument in (*inputs, *(each for job in jobs for each in job.args + job.uses)):
            if type(argument) is Array and argument.data is not None and argument.data in self:
                self.add(self[argument.data], jobs)
                raise DependencyError("it needs data from an earlier job that failed or was cancelled")
