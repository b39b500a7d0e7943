"""The process that clients talk to. It never touches CUDA, so it outlives any kernel.

A request comes in through `rest` or `session`, is checked by `admission`, and is numbered by `supervisor`. It goes
to the `slot` of a worker, which `router` chooses if there are several.
"""
