"""How much of all that a coding agent sends is reused, in a new session and within one."""
