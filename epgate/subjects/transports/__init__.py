"""Production transports."""
