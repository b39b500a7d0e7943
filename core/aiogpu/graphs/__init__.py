"""Graphs of kernels and functions, replayed as one job or kept on a device as a resident."""
