"""The driver for transports, and the gates that only they go through."""
