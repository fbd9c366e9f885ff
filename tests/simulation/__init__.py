"""Warmslot on a virtual clock, with a model of llama-server. Start at `world.py`."""
