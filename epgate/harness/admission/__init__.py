"""Reads policies, receipts and checkouts for the decision in `epgate.receipts`. No torch at import."""
