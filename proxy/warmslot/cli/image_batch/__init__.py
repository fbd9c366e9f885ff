"""Asking one question about many pictures, for `warmslot describe`."""
