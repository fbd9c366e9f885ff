"""Checking requests, for what would crash, hang or mislead llama-server."""
