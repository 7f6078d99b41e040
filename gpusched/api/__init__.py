"""The HTTP API. Its routes only translate between requests and the services."""
