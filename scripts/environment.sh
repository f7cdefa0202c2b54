# shellcheck shell=bash
# Sourced by the other scripts. Builds remuster, installs PyTorch and the development tools if
# they are missing, and puts all of them on PATH. Needs no root, and writes only to the cache.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${REMUSTER_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/remuster}
venv=$cache/venv

for tool in cargo cc python3; do
    if ! command -v "$tool" >/dev/null; then
        echo "error: $tool is not on PATH; remuster needs Rust, a C compiler and Python" >&2
        exit 2
    fi
done

if ! cmp -s "$root/scripts/requirements.txt" "$venv/requirements.txt"; then
    echo "Installing PyTorch and the tools into $venv (about 6 GB, once)" >&2
    [ -x "$venv/bin/pip" ] || python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet uv
    # uv is several times faster, but does not read pip's settings for mirrors and certificates.
    "$venv/bin/uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" \
        --requirement "$root/scripts/requirements.txt" ||
        "$venv/bin/pip" install --quiet --requirement "$root/scripts/requirements.txt"
    cp "$root/scripts/requirements.txt" "$venv/requirements.txt"
fi

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}
export VIRTUAL_ENV=$venv
export PATH=$CARGO_TARGET_DIR/release:$venv/bin:$PATH
cd "$root" || exit
cargo build --release --locked
