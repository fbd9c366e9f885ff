"""What is kept of requests that have ended: the log, the totals, and the reasons for misses."""
