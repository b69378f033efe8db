"""What a reviewer needs to know of receipts, before it is put into words. No torch."""
