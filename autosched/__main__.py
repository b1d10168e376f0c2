from autosched.cli.main import main

main()
