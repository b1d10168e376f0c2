"""One plain function for each command. The CLI and the Python interface both call them."""
