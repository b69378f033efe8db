"""The subjects that `init` copies, one for each kind. Nothing imports them."""
