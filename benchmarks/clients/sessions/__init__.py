"""How much of its system prompt and tools a coding agent's new session reuses."""
