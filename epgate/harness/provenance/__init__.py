"""Ties a receipt to the code that ran, and tells later whether that code is still the same. No torch."""
