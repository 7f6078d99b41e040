"""Ways to run a command on a machine. Each implements `base.Transport`."""
