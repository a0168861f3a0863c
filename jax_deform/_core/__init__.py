"""What all operators share: geometry, the plain-JAX reference, transformation rules and the native lowerings."""
