# shellcheck shell=bash
# Sourced by the testbeds, which keep their logs in $DIR/log and their state in $S.

die() { echo "${0##*/}: $*" >&2; exit 1; }
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2; exit 2; }
await() { # SECONDS WHAT CMD...
  local end=$((SECONDS + $1))
  until "${@:3}" &>/dev/null; do
    ((SECONDS < end)) || die "timed out waiting for $2; see $DIR/log"
    sleep 0.2
  done
}

packages() { # NAME...: installs those of Debian's that are missing
  local p missing=()
  for p; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$p" 2>/dev/null) == installed ]] || missing+=("$p")
  done
  ((${#missing[@]})) || return 0
  # Both testbeds may start at once, and apt does not wait for most of its own locks.
  flock -o /var/lib/apt apt-get -qq update
  DEBIAN_FRONTEND=noninteractive flock -o /var/lib/apt apt-get -qq -o DPkg::Lock::Timeout=300 \
    install --no-install-recommends "${missing[@]}" >"$DIR/log/apt.log"
}

# Each machine is a set of namespaces held by one init process. Killing that process
# takes every process, mount and firewall rule of the machine with it.
started() { awk '$3 != "Z" {print $22}' "/proc/$1/stat" 2>/dev/null; }
record() { echo "$2 $(started "$2")" >"$S/$1.pid"; }
pid() { # NAME: its pid, if it is still the process that was recorded
  local p t
  [[ -f $S/$1.pid ]] && read -r p t <"$S/$1.pid" && [[ $t && $t == "$(started "$p")" ]] && echo "$p"
}
dead() { ! pid "$1" >/dev/null; }
stop() { dead "$1" || kill -KILL "$(pid "$1")"; await 30 "$1 to exit" dead "$1"; }
