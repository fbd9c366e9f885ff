"""The steps that every request takes. Start with `run`."""
