"""Finding plugins, calling their hooks, and keeping what they store."""
