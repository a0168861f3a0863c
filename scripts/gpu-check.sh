#!/usr/bin/env bash
# Tests the wheel in dist/ on a GPU, with no network. benchmarks/gpu_check runs the stages.
# docs/maintainers/gpu-check.md describes them.
# Usage: scripts/gpu-check.sh [first-contact | STAGE | all | list]
set -euo pipefail
cd "$(dirname "$0")/.."

choice=${1:-first-contact}
python=${PYTHON:-python3}
tree=$PWD/build/gpu-check/tree
packages=$PWD/build/gpu-check/packages # Apart, as some of them have docs and examples folders of their own.
results=$(realpath -m "${OUT:-build/gpu-check/results}")
rebuild="run 'make gpu-rebuild' here, or 'make gpu-wheel' anywhere with the network"

fail() {
  echo "gpu-check: $*" >&2
  exit 1
}

# The checkout's package folder would hide an installed wheel, so the tests run in a copy with the wheel in its place.
install_wheel() {
  local pip=("$python" -m pip install --quiet --no-index --no-deps --no-compile --disable-pip-version-check)
  local version
  version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
  rm -rf "$tree" "$packages"
  mkdir -p "$tree"
  cp -r benchmarks csrc docs examples scripts tests pyproject.toml ./*.md "$tree"
  "${pip[@]}" --target "$tree" --find-links dist jax_deform || fail "dist/ has no wheel for Python $version; $rebuild"
  # scripts/gpu-wheel.sh keeps the C++ and CUDA sources that it compiled. The build writes _build.py.
  diff -rq csrc "dist/csrc-for-$version" && diff -rq -x '*.so' -x __pycache__ -x _build.py {.,"$tree"}/jax_deform ||
    fail "the wheel in dist/ is not of this checkout; $rebuild"
  if [[ -d dist/test-packages ]]; then "${pip[@]}" --target "$packages" dist/test-packages/*.whl; fi
}

choices=$("$python" -m benchmarks.gpu_check list)
if [[ $choice == list ]]; then
  echo "$choices"
  exit
fi
grep -qxF -- "$choice" <<<"$choices" || fail "no stage is called '$choice'; choose one of: ${choices//$'\n'/ }"

install_wheel
cd "$tree"
export PYTHONPATH=$tree:$tree/tests:$packages${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -m benchmarks.gpu_check "$choice" --output "$results"
