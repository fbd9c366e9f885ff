"""A request's text: rendering it, the media in it, and its length in tokens."""
