#!/usr/bin/env bash
# Builds into dist/ what scripts/gpu-check.sh installs.
# Usage: scripts/gpu-wheel.sh [VERSION]    for the GPU machine's Python, 3.12 by default; needs the network but no GPU
#        scripts/gpu-wheel.sh here         for this machine's card and Python; needs nvcc and CMake but no network
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "gpu-wheel: $*" >&2
  exit 1
}

# build_wheel [PIP OPTIONS...]. A copy of the sources lets scripts/gpu-check.sh notice later edits.
build_wheel() {
  local sources=csrc-for-$version draft=build/gpu-wheel # So that a failed build leaves the last wheel.
  rm -rf "$draft"
  mkdir -p dist "$draft"
  cp -r csrc "$draft/$sources"
  "$python" -m pip wheel --no-deps --wheel-dir "$draft" "$@" .
  rm -rf dist/jax_deform-*-"cp${version/./}"-*.whl "dist/$sources"
  mv "$draft"/* dist
}

# download FOLDER PACKAGES...
download() {
  rm -rf "$1"
  "$python" -m pip download --no-deps --only-binary=:all: --dest "$@"
}

build_for_any_card() {
  version=$1 python=python$1
  export PYENV_VERSION=$version # Lets pyenv's shim, if that is what PATH holds, find this version.
  "$python" -m pip --version >/dev/null || fail "$python, with pip, must be on PATH"
  JAX_DEFORM_CUDA=${JAX_DEFORM_CUDA:-PYPI} build_wheel
  # Small, pure-Python packages that a machine set up for JAX may lack: for the tests, and for building there.
  download dist/test-packages dm-haiku flatbuffers jmp mlxtend optax tqdm
  download dist/build-packages packaging pathspec 'pybind11>=3' 'scikit-build-core>=0.11'
}

# The build folder is kept, so a second build compiles only what has changed.
build_for_this_card() {
  python=${PYTHON:-python3}
  version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  export PYTHONPATH=$PWD/build/gpu-rebuild-packages${PYTHONPATH:+:$PYTHONPATH}
  if [[ -d dist/build-packages && ! -d build/gpu-rebuild-packages ]]; then
    "$python" -m pip install --quiet --no-index --no-deps --target build/gpu-rebuild-packages dist/build-packages/*.whl
  fi
  "$python" -c 'import jaxlib, pybind11, scikit_build_core' ||
    fail "$python needs jaxlib, pybind11 and scikit-build-core; 'make gpu-wheel' puts the last two in dist/"
  JAX_DEFORM_CUDA=ON build_wheel --no-index --no-build-isolation --config-settings=build-dir=build/gpu-rebuild \
    --config-settings=cmake.define.CMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}"
}

if [[ ${1:-} == here ]]; then build_for_this_card; else build_for_any_card "${1:-3.12}"; fi
