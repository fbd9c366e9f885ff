"""Admitting requests, running each on its model, and showing the state of them all."""
