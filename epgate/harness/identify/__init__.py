"""Which program a black box runs, and whether two of them agree bit for bit."""
