"""The built-in plugins, written on `warmslot.plugin` alone."""
