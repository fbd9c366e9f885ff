"""Finding out how a chat template breaks prefixes, by holding conversations through it.

`puppet` is a model that says what it is told to. `rehearsal` works out what to tell it for each of the
`scenarios`, and `survey` plays them on a bare server and through Warmslot.
"""
