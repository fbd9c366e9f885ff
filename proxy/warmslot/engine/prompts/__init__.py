"""A request's text: rendering it, the pictures in it, and its length in tokens."""
