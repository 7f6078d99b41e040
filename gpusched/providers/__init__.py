"""One adapter per provider behind the protocol in `base`."""
