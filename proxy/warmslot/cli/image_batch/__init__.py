"""Asking one question about many images, for `warmslot describe`."""
