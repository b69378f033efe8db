from epgate.harness.cli import main

main()
