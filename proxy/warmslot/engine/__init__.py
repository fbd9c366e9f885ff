"""The configured models: which one answers a request, and loading and swapping them."""
