"""The driver for subjects that copy busy experts into spare slots on other ranks, and their own gates."""
