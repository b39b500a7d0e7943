"""Devices and their streams: how work is submitted to them, and how its completion is seen."""
