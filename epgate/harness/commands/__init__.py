"""One module for each command. None imports torch until it runs."""
