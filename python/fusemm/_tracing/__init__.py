"""Runs a function on stand-ins, to get its program and the guards under which that holds.

`trace` drives a run, with the tracer for the arguments' library. `reads` makes the guards.
"""
