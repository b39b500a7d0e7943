"""The process that holds a `Scheduler`. It trusts the front, and ends at the first fault."""
