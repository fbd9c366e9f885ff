"""A request's way from the edge to a slot and back, and the models that it passes through."""
