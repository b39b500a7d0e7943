"""The search for the call that caused a fault."""

from collections.abc import Collection, Sequence

from aiogpu.protocol.messages import Drive
from aiogpu_service.dispatch.quarantine import fault_source
from aiogpu_service.dispatch.records import Call

_MOST_INTERRUPTIONS = 2


def find_cause(calls: Sequence[Call], named: Collection[int], residents: set[str]) -> Call | None:
    """Returns the call that is proven to have caused a fault, if any. Marks those that must run alone, to find out.

    `calls` are those that the fault interrupted, and `named` the numbers of the worker's suspects, which may include
    work that has been answered with a timeout.
    """
    numbers, cause = set(named), None
    suspects = _suspects(calls, numbers)
    if len(suspects) == len(numbers) == 1 and residents <= _graph_of(suspects[0]):
        cause = suspects[0]
    elif len(calls) == 1 and calls[0].is_suspect and not residents and numbers <= {calls[0].request.call}:
        cause = calls[0]
    else:
        for call in suspects or (() if residents else calls):  # A resident may have done it with no call at all.
            call.is_suspect = True
    for call in calls:
        call.interruptions += 1
        if call.interruptions >= _MOST_INTERRUPTIONS:  # Alone, it gets to its end whatever others send.
            call.is_suspect = True
    return cause


def find_likely_cause(calls: Sequence[Call], named: Collection[int], residents: set[str]) -> Call | None:
    """Returns the first suspect, if all are one client's, and its data is lost so that it cannot run again."""
    suspects = _suspects(calls, numbers := set(named))
    if residents or len(suspects) != len(numbers) or len({*map(fault_source, suspects)}) != 1:
        return None
    first = suspects[0]
    is_lost = any(record.is_lost for record in first.needs) or any(each.are_lost for each in first.variables)
    return first if is_lost else None


def _suspects(calls: Sequence[Call], numbers: set[int]) -> list[Call]:
    return [call for call in calls if call.request.call in numbers]


def _graph_of(call: Call) -> set[str]:
    return {call.request.graph} if type(call.request) is Drive else {call.makes.id} if call.makes else set()
