import jax

# Sharding tests need several devices, and the count is fixed once a backend starts.
jax.config.update("jax_num_cpu_devices", 4)
