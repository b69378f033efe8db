"""One question a file, and the inputs that ask it."""
