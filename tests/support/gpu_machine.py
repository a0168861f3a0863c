"""Makes a run without a GPU notice the tests that could not pass on a machine with one."""

import functools

import jax
import pytest


@pytest.fixture(autouse=True)
def visible_devices(request, monkeypatch):
    """Most GPU machines have one device, so a test sees one unless it is marked `devices(count)`.

    Asking for a back end by name, as in `jax.devices("cpu")`, still gives all of its devices, as it does beside a GPU.
    """
    if marker := request.node.get_closest_marker("devices"):
        (count,) = marker.args
        if jax.device_count() < count:
            pytest.skip(f"needs {count} devices")
        return
    every, first = jax.devices, jax.devices()[:1]

    def devices(backend=None):
        return every(backend) if backend else list(first)

    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, devices)
    for name in ("device_count", "local_device_count"):
        monkeypatch.setattr(jax, name, lambda backend=None: len(devices(backend)))
    for name in ("make_mesh", "pmap"):
        monkeypatch.setattr(jax, name, functools.partial(getattr(jax, name), devices=first))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that skips for want of a GPU would break unseen, so it fails instead."""
    report = yield
    if report.skipped and jax.default_backend() == "cpu":
        wants_a_gpu = item.get_closest_marker("gpu") or "GPU" in str(report.longrepr)
        if wants_a_gpu:
            report.outcome = "failed"
            report.longrepr = "without a GPU, this test must run on the twin: use the cuda_kernels fixture"
    return report
