# Set-up shared by the other scripts. Apart from Debian packages, all of it lands in .venv.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export PATH="$PWD/.venv/bin:$PATH" PIP_DISABLE_PIP_VERSION_CHECK=1

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

apt_get() {
  if [[ -z ${apt_is_updated:-} ]]; then
    as_root apt-get update -qq
    apt_is_updated=1
  fi
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@"
}

# provide COMMAND PACKAGE...: install the Debian packages unless the command exists.
provide() {
  if ! command -v "$1" >/dev/null; then
    echo "Installing ${*:2}"
    apt_get install -y --no-install-recommends "${@:2}" >/dev/null
  fi
}

# once NAME TEXT COMMAND...: run the command unless it has run since the text changed.
once() {
  local stamp=.venv/$1.done
  if [[ ! -f $stamp || $(<"$stamp") != "$2" ]]; then
    echo "Setting up $1, which can take a few minutes" >&2
    rm -f "$stamp" # A command that fails halfway must run again, whatever the text is then.
    "${@:3}"
    printf '%s\n' "$2" >"$stamp"
  fi
}

# requirements GROUP...: print dependency groups of pyproject.toml. `project` is the package's own.
requirements() {
  python - "$@" <<'END'
import pathlib, sys, tomllib

settings = tomllib.loads(pathlib.Path("pyproject.toml").read_text())
groups = settings["dependency-groups"] | {"project": settings["project"]["dependencies"]}
for name in sys.argv[1:]:
    print(*groups[name], sep="\n")
END
}

# Builds unless nothing has touched the page's sources, or its bundle, since the last time.
build_page() {
  local changed
  if ! changed=$(find src style schema ./*.json jupyter_gpu_guard/{server/openapi.json,shared.json,labextension} \
    -newer .venv/page.done ! -path src/api/contract.ts ! -path src/api/shared.json 2>/dev/null) || [[ $changed ]]; then
    echo "Building the page" >&2
    npm run --silent build:prod >/dev/null
    touch .venv/page.done
  fi
}

# The system's Python if it has the version of `python3`. It is an optimized build, and pyenv's is
# not, which makes the tests a quarter slower.
fastest_python() {
  local version='import sys; print(sys.version_info[:2])'
  if [[ $(/usr/bin/python3 -c "import ensurepip; $version" 2>/dev/null) == "$(python3 -c "$version")" ]]; then
    echo /usr/bin/python3
  else
    echo python3
  fi
}

make_venv() {
  if [[ ! -x .venv/bin/pip ]]; then
    echo "Making .venv" >&2
    python3 -c 'import ensurepip' 2>/dev/null || apt_get install -y python3-venv >/dev/null
    "$(fastest_python)" -m venv .venv
    pip install --quiet --upgrade 'pip>=25.1'
  fi
}

# set_up GROUP: the extension, built from this checkout, with a dependency group of pyproject.toml.
set_up() {
  provide cc gcc libc6-dev # The simulated driver is compiled on first use.
  make_venv
  once "$1" "$(<pyproject.toml)" pip install --quiet --group "$1"
  once npm "$(<package-lock.json)" npm ci --no-audit --no-fund --loglevel=error
  build_page
  # A link instead of pip's copy, so that each new build is picked up. pip must not write through it.
  local installed=.venv/share/jupyter/labextensions/jupyter-gpu-guard
  rm -rf "$installed"
  once package "$(cat pyproject.toml hatch_build.py jupyter_gpu_guard/agent/*.[ch])" \
    pip install --quiet --editable .
  rm -rf "$installed"
  ln -s "$PWD/jupyter_gpu_guard/labextension" "$installed"
}
