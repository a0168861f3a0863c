"""What the operators' tests share: random calls of each operator, two NumPy oracles, and comparisons with them."""
