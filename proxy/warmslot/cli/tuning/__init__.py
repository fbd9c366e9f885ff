"""Measuring which of llama-server's settings are fastest on this machine."""
