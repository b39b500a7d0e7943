"""Backends: the device interface, its CUDA and CPU implementations, and the code analysis that they share."""
