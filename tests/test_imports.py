"""What importing needs, and what it says when something is missing. Each test has an interpreter of its own."""

from support.processes import run_script

HIDE = """
import json, sys

def hide(*names):
    sys.modules.update(dict.fromkeys(names))
"""


def run(script, folder):
    (folder / "script.py").write_text(HIDE + script)
    return run_script(folder / "script.py")


def test_a_jaxlib_older_than_the_headers_is_refused_until_it_is_upgraded(tmp_path):
    script = """
import jax, jaxlib
installed, jaxlib.__version__ = jaxlib.__version__, "0.9.0"
try:
    import jax_deform
except ImportError as error:
    message = f"{error} {error.__cause__}"
jaxlib.__version__ = installed
import jax_deform
print(json.dumps([message, jax_deform.warp([[1.0], [3.0]], [[0.5]], implementation="native")[0, 0].item()]))
"""
    message, value = run(script, tmp_path)
    assert "Upgrade jaxlib" in message
    assert value == 2


def test_importing_loads_no_framework_and_starts_no_backend(tmp_path):
    script = """
import jax, jax_deform, jax_deform.compat
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a backend has started.
loaded = [name for name in ("flax", "haiku", "matplotlib", "torch") if name in sys.modules]
print(json.dumps([loaded, jax.device_count("cpu")]))
"""
    assert run(script, tmp_path) == [[], 3]


def test_a_module_without_its_dependency_names_the_extra(tmp_path):
    script = """
hide("flax", "haiku", "matplotlib", "jax2onnx")
errors = {}
for module in ("nnx", "linen", "haiku", "plot", "onnx"):
    try:
        __import__(f"jax_deform.{module}")
    except ImportError as error:
        errors[module] = str(error)
print(json.dumps(errors))
"""
    errors = run(script, tmp_path)
    for module, extra in {"nnx": "flax", "linen": "flax", "haiku": "haiku", "plot": "plot", "onnx": "onnx"}.items():
        assert f"jax_deform[{extra}]" in errors[module]


def test_a_missing_cpu_module_is_explained(tmp_path):
    script = """
hide("jax_deform._cpu")
try:
    import jax_deform
except ImportError as error:
    print(json.dumps(str(error)))
"""
    assert run(script, tmp_path).startswith("jax_deform's compiled CPU module is missing")


def test_a_gpu_without_the_cuda_build_warns_once_and_names_the_command(tmp_path):
    script = """
hide("jax_deform._cuda")
import functools, warnings
import jax, jax_deform, numpy as np

def lower(size, implementation):
    function = jax.jit(functools.partial(jax_deform.deform_sample, implementation=implementation))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered = function.trace(np.ones((size, 2)), np.ones((1, 1, 1, 1))).lower(lowering_platforms=("cuda",))
    assert "@jax_deform_cuda" not in lowered.as_text()
    return [str(warning.message) for warning in caught]

try:
    lower(2, "native")
except ValueError as error:
    print(json.dumps([str(error), lower(3, "xla"), lower(4, None), lower(5, None)]))
"""
    error, on_request, (warning,), second_time = run(script, tmp_path)
    assert on_request == second_time == []
    assert "JAX_DEFORM_CUDA=PYPI pip install" in warning
    assert "JAX_DEFORM_CUDA=PYPI pip install" in error
