"""Running requests in the slots of servers that Warmslot started."""
