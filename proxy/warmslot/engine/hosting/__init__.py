"""Loading, swapping and ending the models whose servers Warmslot runs."""
