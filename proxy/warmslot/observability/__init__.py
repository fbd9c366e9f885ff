"""What operators are shown: the request log, cache misses, metrics and the status page."""
