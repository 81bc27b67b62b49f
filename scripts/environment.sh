# Sourced by the other scripts: goes to the repository's root and enters .venv, making it if needed.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

[[ -x .venv/bin/pip ]] || python3 -m venv .venv
source .venv/bin/activate
export PIP_DISABLE_PIP_VERSION_CHECK=1

# Installs dependency groups of pyproject.toml.
install_groups() {
  pip install --quiet 'pip>=25.1'
  pip install --quiet "${@/#/--group=}"
}

# Builds in the folder $1 with the CMake options that follow, and puts the package in $1/package.
build_package() {
  cmake -S . -B "$1" -G Ninja -DLONGWAVE_TORCH=ON "${@:2}"
  cmake --build "$1" --target longwave_torch
  rm -rf "$1/package" && mkdir "$1/package" && cp -r python/longwave "$1/package"
  cmake --install "$1" --component python --prefix "$1/package"
}
