"""Hosts in network namespaces of their own, each with a decoy interface and one on a switch. Needs root."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable


class Network:
    def __init__(self, hosts: Iterable[str]) -> None:
        self.names = {host: f"remuster-{os.getpid()}-{host}" for host in ("switch", *hosts)}

    def ip(self, host: str, command: str) -> None:
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True)

    def build(self) -> None:
        """The hosts get the addresses 10.77.0.1 and on, in their order."""
        for name in self.names.values():
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True)
        self.ip("switch", "link add name bridge0 up type bridge")
        for number, host in enumerate(list(self.names)[1:], start=1):
            self.ip(host, "link set lo up")
            self.ip(host, "link add name decoy up type veth peer name decoy-end")
            self.ip(host, "address add 10.99.0.1/24 dev decoy")
            peer = f"port-{host} netns {self.names['switch']}"
            self.ip(host, f"link add name fabric up type veth peer name {peer}")
            self.ip(host, f"address add 10.77.0.{number}/24 dev fabric")
            self.plug(host)

    def remove(self) -> None:
        for name in self.names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)

    def plug(self, host: str) -> None:
        self.ip("switch", f"link set port-{host} master bridge0 up")

    def unplug(self, host: str) -> None:
        self.ip("switch", f"link set port-{host} nomaster")

    def pids(self, host: str) -> list[int]:
        listed = subprocess.check_output(["ip", "netns", "pids", self.names[host]])
        return list(map(int, listed.split()))

    def cut_power(self, host: str) -> None:
        """Ends all that runs on the host, with no word to anybody. It stays unplugged."""
        self.unplug(host)
        # Stopping all first keeps any from reacting to another's death.
        for number in (signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL):
            for pid in self.pids(host):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def prefix(self, host: str) -> list[str]:
        """The words that run a command on the host."""
        return ["ip", "netns", "exec", self.names[host]]

    def flags(self, host: str) -> list[str]:
        """The flags by which a launcher on the host finds the first host."""
        return ["--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1", "--node-name", host]
