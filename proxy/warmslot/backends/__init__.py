"""Where a request runs: in a slot of a server that Warmslot started, or on a server elsewhere."""
