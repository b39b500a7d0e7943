"""Every feature through every interface, on inputs that nothing was tuned to, beside what one would write instead."""

from benchmarks.wide import commands, interfaces, local

CASES = {
    "wide": interfaces.in_process,
    "wide-local": local.local,
    "wide-remote": interfaces.remote,
    "wide-commands": commands.commands,
}
