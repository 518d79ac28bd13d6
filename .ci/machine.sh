# What `run` and `check_release` need of a fresh machine. The Makefile installs the rest.

# Prints the path of a Python of the given version. The tests mostly trace, which conda-forge's
# optimised build does a quarter faster than pyenv's.
python_of() {
  local candidate prefix="$PWD/.venvs/python$1"
  if command -v micromamba >/dev/null && [ ! -d "$prefix" ]; then
    micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "python=$1" >&2 || true
  fi
  for candidate in "$prefix/bin/python" "python$1" "$(pyenv root 2>/dev/null)/versions/$1".*/bin/python; do
    if "$candidate" -c '' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  python3 -m venv .venvs/uv >&2
  .venvs/uv/bin/pip install --quiet uv >&2
  .venvs/uv/bin/uv python install "$1" >&2
  .venvs/uv/bin/uv python find "$1"
}

if ! command -v c++ >/dev/null; then
  apt-get update --quiet && apt-get install --quiet --yes g++
fi
