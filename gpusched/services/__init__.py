"""The operations that the command line, the client and the dashboard share."""
