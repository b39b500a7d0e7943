"""Kernels: from CUDA C++ source to compiled, cached and loaded functions, and the checks on their arguments."""
