"""The driver for combines, and the checks of a weighted sum that transports and redundant experts share."""
