"""The two kinds of failure that people are shown."""


class SetupError(Exception):
    """Something that the operator must mend. The message is shown as it is, with no traceback."""
