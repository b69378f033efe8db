"""Receipts and decisions for people. Every string from a receipt is untrusted text. No torch."""
