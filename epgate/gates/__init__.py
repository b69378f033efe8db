"""The questions that epgate asks of a subject, and the inputs that ask them."""
