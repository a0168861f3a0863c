import jax
import pytest

# Sharding tests need several devices, and the count is fixed once a backend starts.
jax.config.update("jax_num_cpu_devices", 4)

pytest.register_assert_rewrite("support")


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param
