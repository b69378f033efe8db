"""One run: its request, plan, measurement and receipts."""
