"""Finding out how a chat template breaks prefixes, by holding conversations through it.

`scripted_model` says what it is told to. `reply_search` works out what to tell it for each of the
`scenarios`, and `check` plays them on a bare server and through Warmslot.
"""
