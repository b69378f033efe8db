"""Gates for routers: logits in, ids and weights out."""
