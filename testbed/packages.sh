#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing.
set -euo pipefail

missing=()
for package; do
  [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0
# Both testbeds may start at once, and apt does not wait for most of its own locks.
exec 9</var/lib/apt
flock 9
apt-get -qq update 9<&-
DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install \
  --no-install-recommends "${missing[@]}" 9<&-
