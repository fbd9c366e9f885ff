"""Warmslot's machinery. Only `warmslot.plugin` and `warmslot.testing` are public."""
