"""Drives a server of its own with mixed work and faults, checks every answer, and fails if anything grows."""
