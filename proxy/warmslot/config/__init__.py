"""The YAML file: its schema, and reading it with mistakes reported by line."""
