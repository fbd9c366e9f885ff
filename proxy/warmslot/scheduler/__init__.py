"""Which request gets which slot, and when. Nothing here does I/O, and time is an argument."""
