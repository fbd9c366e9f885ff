"""The APIs that clients speak. Each turns a body into requests, and replies into its own format."""
