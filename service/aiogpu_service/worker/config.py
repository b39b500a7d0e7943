"""The settings that reach a worker. The token is not among them."""

import msgspec


class Config(msgspec.Struct, frozen=True):
    devices: str | None
    app: str | None
    is_exposed: bool
    sandbox: bool
    spin: float
    max_output: int
    max_run_time: float
    max_compile_time: float
    max_compile_memory: int
