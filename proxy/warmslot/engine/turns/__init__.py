"""One reply, from the queue to the pause after it."""
