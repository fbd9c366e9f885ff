"""What operators are shown: the status page, metrics and logs."""
