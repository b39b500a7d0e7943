"""The process that clients talk to. It never touches CUDA, so it outlives any kernel.

A request comes in through `rest` or `session`, is checked by `desk`, and goes to the worker through `supervisor`.
"""
