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
