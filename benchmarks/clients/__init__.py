"""Three-turn conversations from real clients, through Warmslot and through a bare llama-server."""
