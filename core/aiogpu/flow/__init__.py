"""Flows: sequential code whose tasks are ordered by the data that they read and write."""
