"""How fast does a controller order a restart, and how large is it? An argument gives the agents, by default 4,000."""

import os
import subprocess
import sys
import tempfile

import harness

AGENTS = int(sys.argv[1]) if sys.argv[1:] else 4000
FAULTS = 15


def main() -> None:
    harness.allow_descriptors()
    fleet = ["--quiet", "--release", "--example", "fleet"]
    subprocess.run(["cargo", "build", *fleet], check=True)
    port = harness.free_port()
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "REMUSTER_HOME": home, "REMUSTER_SECRET": os.urandom(16).hex()}
        # The launcher's own agent is real, and comes on top of the played ones.
        meeting = ["--nnodes", str(AGENTS + 1), "--node-rank", "0", "--master-port", str(port)]
        command = [*harness.remuster(*meeting).command, "--no-python", "sleep", "600"]
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as host:
            assert host.stderr is not None
            host.stderr.readline()  # It says that it is waiting for nodes.
            played = subprocess.check_output(
                ["cargo", "run", *fleet, "--", str(port), str(AGENTS), str(FAULTS)], env=env
            )
            peak = harness.peak_mb(harness.own_processes(host.pid)[1])
            host.terminate()
            host.communicate()
    print(
        f"fault to the last relaunch order: {harness.spread([float(line) for line in played.split()])}"
    )
    print(f"the controller's peak RSS: {peak:.0f} MB")


if __name__ == "__main__":
    main()
