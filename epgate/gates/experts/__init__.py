"""The driver for `experts` and `layer` subjects, and the gates that only they go through."""
