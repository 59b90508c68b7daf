"""The public functions, one to a file. Each command is a thin call of one."""
