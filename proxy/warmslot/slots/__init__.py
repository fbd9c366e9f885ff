"""Which slot a request gets, and keeping what it displaces.

`prefix`, `state`, `rates`, `planner` and `scheduler` do no I/O and take time as an argument. `pool` and
`lease` carry their decisions out.
"""
