"""Outside libraries behind epgate's protocols."""
