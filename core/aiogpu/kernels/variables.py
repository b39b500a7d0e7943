"""The modules that the kernels of one source have on one device, and the `__device__` variables in them."""

from collections.abc import Mapping
from typing import NamedTuple

from aiogpu.backends.interface import Backend, Module, Variable
from aiogpu.errors import CompileError
from aiogpu.kernels.program import Entries, Program

Values = Mapping[str, bytes]  # by symbol


class _Instance(NamedTuple):
    """A variable, the module that holds it, and the kernel for which that was loaded."""

    variable: Variable
    image: str
    label: str


class SharedModules:
    """Each mutable variable is in just one of the modules, so that all the kernels see one value. It all blocks."""

    def __init__(self) -> None:
        self.modules: dict[str, Module] = {}  # by the key of their image
        self.restored: dict[str, bytes] = {}  # values from another process, of variables that are not loaded yet
        self._instances: dict[str, _Instance] = {}

    def load(self, label: str, program: Program, backend: Backend) -> Entries:
        instances = {each.symbol: _Instance(each, program.image, label) for each in program.variables}
        for symbol, new in instances.items():
            old = self._instances.get(symbol, new)
            if old.image != new.image and (old.variable.is_written or new.variable.is_written):
                raise CompileError(
                    f"{label} and {old.label} use the variable {symbol}, but were compiled apart and cannot share it; "
                    "declare both in the source, as in `template __global__ void k<float>(float*);`"
                )
        entries = program.load(backend, self.modules)
        for symbol in instances.keys() & self.restored.keys():
            self.modules[program.image].write(symbol, self.restored[symbol])
            del self.restored[symbol]
        self._instances = instances | self._instances
        return entries

    def save(self) -> Values | None:
        """None if a variable holds an address, which would mean nothing in another process."""
        values = dict(self.restored)
        for symbol, (variable, image, _) in self._instances.items():
            if variable.is_written:
                values[symbol] = contents = self.modules[image].read(symbol, variable.size)
                if variable.may_hold_address or self.modules[image].has_address(contents):
                    return None
        return values
