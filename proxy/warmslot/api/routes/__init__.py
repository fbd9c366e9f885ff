"""The routes that are not dialects."""
