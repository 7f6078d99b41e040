"""The steps that buy, check and end a machine."""
