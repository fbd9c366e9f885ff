"""Requests and tokens by caller, model and day."""
