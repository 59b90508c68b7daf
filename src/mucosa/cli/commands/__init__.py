"""One module to each command. Each is a thin call of the function of the same name in `mucosa`."""
