"""The `epgate` command, for use from a checkout and under torchrun."""

from epgate.harness.cli import main

if __name__ == "__main__":
    main()
