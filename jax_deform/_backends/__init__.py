"""The back ends, which each compute `gather`, `conv` and `pool`. `protocol` says what a back end must provide."""
