# Shared by the scripts in this folder, which source it. It moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

JOBS=${JOBS:-$(getconf _NPROCESSORS_ONLN)}
((JOBS <= 8)) || JOBS=8 # A file that includes libtorch takes up to 2 GB to compile.
export JOBS CMAKE_BUILD_PARALLEL_LEVEL=$JOBS

step() { printf '\n== %s (at %d:%02d)\n' "$*" $((SECONDS / 60)) $((SECONDS % 60)); }

# Installs those of these Debian packages that are missing, or says that it cannot.
system_packages() {
  local package missing=() as_root=()
  if ! command -v apt-get >/dev/null; then
    echo "No apt-get here. If a step fails, install your system's equivalents of: $*"
    return
  fi
  for package; do
    [[ $(dpkg-query -W -f '${Status}' "$package" 2>/dev/null) == *'ok installed' ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo -n)
  step "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}" ||
    echo "If a step fails, run: sudo apt-get install ${missing[*]}"
}

# environment FOLDER GROUP [REQUIREMENT...]: a virtual environment with a dependency group of
# pyproject.toml, made or brought up to date, and activated.
environment() {
  local folder=$1 group=$2 python=${PYTHON:-python3}
  shift 2
  step "Python packages in $folder"
  [[ $(command -v "$python") != /usr/bin/python3 ]] || system_packages python3-venv python3-dev
  [[ -x $folder/bin/pip ]] || "$python" -m venv "$folder"
  VIRTUAL_ENV=$(cd "$folder" && pwd)
  export VIRTUAL_ENV PATH=$VIRTUAL_ENV/bin:$PATH
  # uv installs PyTorch's gigabytes several times faster than pip.
  [[ -x $folder/bin/uv ]] || python -m pip install --quiet --disable-pip-version-check uv
  uv pip install --quiet --system-certs --compile-bytecode --group "$group" "$@"
}

# build_package [--editable]: compiles what has changed, and installs into the active environment.
build_package() {
  step "Building onnx_grad_ext (several minutes the first time)"
  export ONNX_GRAD_EXT_BUILD_DIR=$PWD/build/${VIRTUAL_ENV##*/.}
  mkdir -p build
  local log=$ONNX_GRAD_EXT_BUILD_DIR.log
  if ! python -m pip install --verbose --disable-pip-version-check --no-build-isolation --no-deps \
    --force-reinstall "$@" . >"$log" 2>&1; then
    tail -n 100 "$log"
    echo "The build failed. All of its output is in $log."
    return 1
  fi
}
