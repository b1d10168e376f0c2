"""Parses arguments and prints. Each command imports when it runs, to keep --help quick."""
