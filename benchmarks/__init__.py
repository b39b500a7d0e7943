"""Times aiogpu beside what its users would write without it. Run `python -m benchmarks` on a GPU."""
