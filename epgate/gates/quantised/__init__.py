"""Experts on quantised weights: how a batch is stored in a format, the inputs that are exact there, and two gates."""
