"""One package per provider, each a plugin, and the code that they share. See docs/plugins.md."""
