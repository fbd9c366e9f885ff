"""llama-server processes: their flags, their lives, and talking to them."""
