"""The public operators. Each checks its arguments and reduces to `gather` or `conv`."""
