"""What `/v2` serves: the operator's functions that declare their tensors, and graphs that clients have put."""

import asyncio
import contextlib
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter as clock
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from aiogpu import ArgumentError, DataLostError, JobTimeoutError
from aiogpu.base.values import show
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment, from_numbers, pack, spell, to_layout, unpack
from aiogpu.protocol.bodies import Array, FunctionInfo, Graph, Job, Port, Source, Tensor
from aiogpu.protocol.channel import encode
from aiogpu.protocol.errors import CancelledError, ForbiddenError, NotFoundError, unloaded_error
from aiogpu.protocol.values import unpack_result
from aiogpu_service.api import text
from aiogpu_service.api.inline import InlineKernels
from aiogpu_service.api.requester import Requester
from aiogpu_service.api.results import RestCall
from aiogpu_service.api.statistics import Counters
from aiogpu_service.api.tensors import InferSpec, ModelMetadata, decode_request, describe, fits
from aiogpu_service.dispatch.admission import Admission
from aiogpu_service.dispatch.objects import TEXT_DTYPES
from aiogpu_service.dispatch.records import find
from aiogpu_service.transport.app_hello import AppHello

Outputs = dict[str, tuple[tuple[int, ...], Any]]  # the shape and the binary form of each
ModelKind = Literal["function", "graph"]

_NAME = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_SHORT_HEADER = 2048


class Model:
    """The base of what `/v2` serves: a name, declared tensors, and a way to run a request from HTTP or gRPC."""

    kind: ClassVar[ModelKind]
    max_batch = 0

    def __init__(self, name: str, platform: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        self.metadata = ModelMetadata(name, platform, describe(inputs), describe(outputs))
        self.counters = defaultdict[str, Counters](Counters)  # by tenant
        self._remembered = functools.lru_cache(128)(functools.partial(_plan, inputs, outputs))

    def plan(self, header: bytes) -> InferSpec:
        """Parses and checks the JSON of a request."""
        return self._remembered(header) if len(header) < _SHORT_HEADER else _plan(self.inputs, self.outputs, header)

    def is_ready(self, admission: Admission) -> bool:
        return admission.is_ready

    async def infer(self, requester: Requester, plan: InferSpec, binary: memoryview) -> Outputs:
        """Runs a request whose binary tensors are in `binary`, and counts it."""
        start, counters = clock(), self.counters[requester.admission.tenant.name]
        try:
            rest_call = await (self._run_in_time if plan.timeout else self.run)(requester, plan, binary)
            outputs = self._outputs(rest_call)
        except BaseException:
            counters.add_failure(clock() - start)
            raise
        counters.add(clock() - start, getattr(rest_call.outcome, "elapsed", None), plan.rows if self.max_batch else 1)
        return outputs

    async def _run_in_time(self, requester: Requester, plan: InferSpec, binary: memoryview) -> RestCall:
        """As in Triton, a request's timeout limits its wait in the queue. One that has started runs to its end."""
        timer = asyncio.get_running_loop().call_later(plan.timeout, requester.cancel)
        try:
            return await self.run(requester, plan, binary)
        except CancelledError:
            raise JobTimeoutError(f"the request did not start within its timeout of {plan.timeout:g} s") from None
        finally:
            timer.cancel()

    def run(self, requester: Requester, plan: InferSpec, binary: memoryview) -> Awaitable[RestCall]:
        raise NotImplementedError

    def _outputs(self, rest_call: RestCall) -> Outputs:
        raise NotImplementedError


def _plan(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], header: bytes) -> InferSpec:
    return InferSpec(decode_request(header), inputs, outputs)


def _contents(array: Array, attachments: Sequence[Attachment]) -> tuple[Any, Any]:
    return array.shape, array.bytes if array.attachment is None else attachments[array.attachment].data


class FunctionModel(Model):
    """One of the operator's functions. It is ready once a worker has run its setup."""

    kind = "function"

    def __init__(self, name: str, function: FunctionInfo) -> None:
        super().__init__(name, "aiogpu_function", function.inputs, function.outputs)
        self._is_padded = function.is_padded
        if all(each.shape[:1] == (-1,) for each in (*self.inputs.values(), *self.outputs.values())):
            self.max_batch = function.max_batch  # Otherwise only its preprocess knows the rows of a request.

    def is_ready(self, admission: Admission) -> bool:
        return admission.is_ready and any(self.name in slot.loaded for slot in admission.supervisor.slots)

    def run(self, requester: Requester, plan: InferSpec, binary: memoryview) -> Awaitable[RestCall]:
        job = Job(tuple(plan.arrays(binary).values()), function=self.name, priority=plan.priority)
        return requester.ask(wire.Submit(0, job))

    def _outputs(self, rest_call: RestCall) -> Outputs:
        returned = unpack_result(rest_call.outcome.result, rest_call.outcome.outputs.__getitem__)
        if not isinstance(returned, dict):
            returned = self._by_name(returned)
        return {name: self._checked(name, returned.get(name), rest_call.attachments) for name in self.outputs}

    def _by_name(self, returned: Any) -> dict[str, Any]:
        """Names the parts of a result. A list is a sequence of outputs, unless the only output is text."""
        is_one_text = len(self.outputs) == 1 and next(iter(self.outputs.values())).dtype in TEXT_DTYPES
        values = returned if isinstance(returned, tuple if is_one_text else tuple | list) else [returned]
        return dict(zip(self.outputs, values, strict=True)) if len(values) == len(self.outputs) else {}

    def _checked(self, name: str, value: Any, attachments: Sequence[Attachment]) -> tuple[Any, Any]:
        declared = self.outputs[name]
        if declared.dtype in TEXT_DTYPES:
            return self._checked_text(name, value, attachments)
        if isinstance(value, int | float):  # as a NumPy scalar arrives
            value = pack(np.asarray(from_numbers(value, declared.dtype)), [])
        if type(value) is Array and value.dtype == declared.dtype and fits(value.shape, declared, self._is_padded):  # type: ignore[arg-type]
            return _contents(value, attachments)
        got = f"{value.dtype} with shape {value.shape}" if type(value) is Array else "no array for it"
        raise self._mismatch(name, got)

    def _checked_text(self, name: str, value: Any, attachments: Sequence[Attachment]) -> tuple[Any, Any]:
        declared, what = self.outputs[name], f"the output {name!r} of {self.name}"
        elements, shape = text.flatten(what, unpack(value, attachments).tolist() if type(value) is Array else value)
        if not elements:  # An empty list does not show its inner lengths.
            shape += tuple(max(length, 0) for length in declared.shape[len(shape) :])
        if not fits(shape, declared, self._is_padded):
            raise self._mismatch(name, f"the shape {shape}")
        return shape, text.join(text.convert(what, elements, declared.dtype))

    def _mismatch(self, name: str, got: str) -> ArgumentError:
        declared = self.outputs[name]
        return ArgumentError(
            f"{self.name} declares the output {name!r} as {declared.dtype} with shape {declared.shape}, "
            f"but returned {got}"
        )


class GraphModel(Model):
    """A model that is a resident graph. After a fault it is launched again, if it would give the same answers.

    Its ids are those of `owner`, whoever calls it. If it is lost, the error advises `remedy`: to put or load it again.
    """

    kind = "graph"

    def __init__(self, name: str, graph: Graph, owner: Admission, inline: InlineKernels, remedy: str = "put") -> None:
        if graph.lifetime is not None:
            raise ArgumentError("a model stays until it is deleted, so it takes no lifetime")
        super().__init__(name, "aiogpu_graph", _tensors(graph.inputs), _tensors(graph.outputs))
        self.resident = ""  # its id
        self._graph, self._owner, self._inline, self._remedy = graph, owner, inline, remedy
        self._has_buffers = bool(graph.buffers or (graph.handler and graph.handler.buffers))
        self._kernels = {step.kernel for step in graph.all_steps if type(step.kernel) is str}
        self._revisions: dict[str, int] = {}  # of the stored data that it has copied
        self._lock = asyncio.Lock()
        self._steps = 0

    def has_same_graph(self, graph: Graph) -> bool:
        return encode(graph) == encode(self._graph)  # NaN would not equal itself.

    def is_ready(self, admission: Admission) -> bool:
        return admission.is_ready and self.is_intact

    @property
    def is_intact(self) -> bool:
        """Whether it has its resident, or can launch one that would give the same answers."""
        if (record := self._owner.graphs.get(self.resident)) and any(each.are_lost for each in record.variables):
            return False
        with contextlib.suppress(DataLostError, NotFoundError):
            return bool(self._can_restart() or find(self._owner.graphs, self.resident, "graph"))
        return False

    def _can_restart(self) -> bool:
        records = ((self._owner.data.get(identifier), revisions) for identifier, revisions in self._revisions.items())
        is_unchanged = all(each and each.revisions == revisions and not each.is_lost for each, revisions in records)
        return is_unchanged and not self._has_buffers and self._kernels <= self._owner.kernels.keys()

    def _check_restart(self, replacing: str) -> None:
        if replacing and not self._can_restart():
            raise DataLostError(f"the model {show(self.name)} has lost its graph; {self._remedy} it again")

    async def launch(self, requester: Requester, replacing: str = "") -> None:
        async with self._lock:
            if self.resident != replacing:
                return
            # A copy, since sources are replaced by the ids of kernels, and those may be evicted.
            graph, requester = copy.deepcopy(self._graph), copy.copy(requester)
            requester.admission = admission = self._owner
            self._check_restart(replacing)
            await self._inline.compile(requester, graph.all_steps)
            self._check_restart(replacing)
            named = (each.data for step in graph.all_steps for each in step.args + step.uses if type(each) is Array)
            self._revisions = {
                each: admission.data[each].revisions for each in named if each and each in admission.data
            }
            self.resident = (await requester.ask(wire.Launch(0, graph))).outcome.graph.id
            admission.graphs[self.resident].model = self.name
            admission.delete(replacing)

    async def stop(self, requester: Requester) -> None:
        """Waits for the steps that are under way, and then deletes the resident."""
        while self._steps:
            await asyncio.sleep(0.005)
        with contextlib.suppress(NotFoundError):
            await requester.ask(wire.Delete(0, self.resident))

    async def run(self, requester: Requester, plan: InferSpec, binary: memoryview) -> RestCall:
        self._steps += 1
        owner = None if requester.admission is self._owner else self._owner
        try:
            return await requester.ask(wire.Drive(0, used := self.resident, "step", {**plan.arrays(binary)}), (), owner)
        except (DataLostError, NotFoundError):
            await asyncio.shield(self.launch(requester, used))  # gRPC cancels the task of a client that leaves.
            return await requester.ask(wire.Drive(0, self.resident, "step", {**plan.arrays(binary)}), (), owner)
        finally:
            self._steps -= 1

    def _outputs(self, rest_call: RestCall) -> Outputs:
        return {name: _contents(array, rest_call.attachments) for name, array in rest_call.outcome.outputs.items()}


def _tensors(ports: Mapping[str, Port]) -> dict[str, Tensor]:
    layouts = {name: to_layout(port.shape, port.dtype) for name, port in ports.items()}
    return {name: Tensor(each.shape, spell(each.dtype)) for name, each in layouts.items()}


class Offers(NamedTuple):
    """The app's kernels, and its graphs as models. `graph_names` also has those that have been unloaded."""

    kernels: Mapping[str, Source]
    graphs: dict[str, GraphModel]
    graph_names: frozenset[str]

    def resolve(self, jobs: Iterable[Job]) -> None:
        """Replaces each name of one of these kernels with its source, as if the job had come with that."""
        for job in jobs:
            if type(job.kernel) is str:
                job.kernel = self.kernels.get(job.kernel, job.kernel)


_NO_OFFERS = Offers({}, {}, frozenset())


def check_spelling(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ArgumentError(f"a model's name is up to 128 letters, digits, '_', '.' and '-', got {show(name)}")


class Models(Mapping[str, Model]):
    """The models that one tenant may call, by name: its own `graphs`, and behind those, all that the operator has.

    The operator's, which has no `operators`, has the app's graphs, and its functions that declare their inputs.
    """

    def __init__(self, admission: Admission, operators: "Models | None" = None) -> None:
        self.graphs: dict[str, GraphModel] = {}
        self._supervisor = admission.supervisor
        self._operators = operators
        self._offers = _NO_OFFERS
        self._of_app: dict[str, Model] = {}
        self._shared: Mapping[str, Model] = self._of_app if operators is None else operators
        if operators is None:
            self._supervisor.watchers.append(self._follow_app)
            self._follow_app()

    @property
    def offers(self) -> Offers:
        return self._offers if self._operators is None else self._operators.offers

    def offer(self, offers: Offers) -> None:
        self._offers = offers
        self._follow_app()

    @property
    def awaits_offers(self) -> bool:
        """Whether the app has kernels or graphs that have yet to be deployed, as when a cluster's first node joins."""
        hellos = (slot.hello for slot in self._supervisor.slots[:1] if self.offers is _NO_OFFERS)
        return any(isinstance(each, AppHello) and (each.kernels or each.graphs) for each in hellos)

    @property
    def unloaded(self) -> set[str]:
        """The names of the app's models that the operator has unloaded."""
        return {*self._supervisor.hello.declared, *self.offers.graph_names} & self._supervisor.reloader.release.unloaded

    def _follow_app(self) -> None:
        """Follows a reload or an unload, and the first worker of a cluster. A model keeps its counts."""
        earlier, unloaded, declared = self._of_app.copy(), self.unloaded, self._supervisor.hello.declared.items()
        self._of_app.clear()
        functions = (FunctionModel(name, each) for name, each in declared if each.inputs and name not in unloaded)
        for model in (*functions, *self._offers.graphs.values()):
            self._of_app[model.name], model.counters = model, earlier.get(model.name, model).counters

    def __getitem__(self, name: str) -> Model:
        if (model := self.graphs.get(name) or self._shared.get(name)) is None:
            raise self.missing(name)
        return model

    def missing(self, name: str) -> NotFoundError:
        if name in self.unloaded:
            return unloaded_error(name)
        return NotFoundError(f"there is no model {show(name)}; the server has {show(sorted(self))}")

    def get(self, name: str, default: Any = None) -> Any:
        return self.graphs.get(name) or self._shared.get(name, default)

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter({*self.graphs, *self._shared})

    def __len__(self) -> int:
        return len({*self})

    def graph(self, name: str) -> GraphModel:
        """Returns one of the tenant's own graphs."""
        if name in self.graphs:
            return self.graphs[name]
        if isinstance(self[name], GraphModel) and self._operators is not None:
            raise ForbiddenError(f"{show(name)} is one of the operator's graphs")
        raise self._belongs_to_app(name)

    def check_name(self, name: str) -> None:
        """Raises unless a graph may be put under this name."""
        check_spelling(name)
        if isinstance(self.get(name), FunctionModel) or name in self.unloaded or name in self.offers.graphs:
            raise self._belongs_to_app(name)

    def _belongs_to_app(self, name: str) -> ArgumentError:
        whose = "app's graphs" if name in self.offers.graph_names else "operator's functions"
        return ArgumentError(f"{show(name)} is one of the {whose}")
