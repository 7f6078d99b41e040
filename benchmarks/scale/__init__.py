"""How much one installation holds, on Redis and PostgreSQL. docs/scale.md has the figures."""
