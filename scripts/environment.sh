# shellcheck shell=bash
# Sourced by the other scripts. Installs PyTorch and the development tools if they are missing,
# builds remuster as `build` says (release, debug or none), and puts all of them on PATH. Needs no
# root, and writes only to the cache.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${REMUSTER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/remuster}
venv=$cache/venv

for tool in cargo cc flock python3; do
    if ! command -v "$tool" >/dev/null; then
        echo "error: $tool is not on PATH; this needs Rust, a C compiler, Python and util-linux" >&2
        exit 2
    fi
done

install_tools() {
    # Two scripts may run at once.
    flock 9
    cmp -s "$root/scripts/requirements.txt" "$venv/requirements.txt" && return
    echo "Installing PyTorch and the tools into $venv (about 6 GB, once)" >&2
    [ -x "$venv/bin/pip" ] || python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet uv
    # uv is several times faster, but does not read pip's settings for mirrors and certificates.
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" \
        --requirement "$root/scripts/requirements.txt" ||
        "$venv/bin/pip" install --quiet --requirement "$root/scripts/requirements.txt"
    # This compiles the modules that every rank imports, which each would otherwise do by itself.
    PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -c 'import torch._dynamo, torch.distributed.checkpoint'
    cp "$root/scripts/requirements.txt" "$venv/requirements.txt"
}

# For processes that cannot write to the environment, and for timings that must not include this.
compile_bytecode() {
    # Some of the packages' files are for later versions of Python.
    "$venv/bin/python" -m compileall -qq -j0 "$venv/lib" || true
}

mkdir -p "$cache"
install_tools 9>"$cache/lock" &
installing=$!

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
# An incremental build is slower the first time. Set this to 1 while you work on the code.
export CARGO_INCREMENTAL=${CARGO_INCREMENTAL:-0}
export VIRTUAL_ENV=$venv
export PATH=$CARGO_TARGET_DIR/${build:?}:$venv/bin:$PATH
cd "$root" || exit
case $build in
release) cargo build --locked --release ;;
debug) cargo build --locked ;;
esac
wait "$installing"
