"""The limit on open files, in `remuster run` and in a server."""

import contextlib
import resource
import socket

from rig import free_port, pick

# Prints its soft limit, and holds 100 connections to the store until all ranks do.
CLIENTS = """
    import resource, socket, struct
    print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    def connect():
        client = socket.create_connection(("localhost", int(os.environ["MASTER_PORT"])))
        client.sendall(struct.pack("=BIBI", 0, 0x3C85F7CE, 13, 7))
        assert client.recv(4) == struct.pack("=I", 7)
        return client
    clients = [connect() for _ in range(100)]
    mark(f"connected-{RANK}")
    for rank in range(int(os.environ["WORLD_SIZE"])):
        wait_for(f"connected-{rank}")
"""


def limited(soft, hard):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_the_store_serves_past_the_soft_limit_which_ranks_keep(site):
    job = site.run("--nproc-per-node", 3, site.script(CLIENTS), preexec_fn=limited(128, 1024))
    assert job.stdout.split() == ["128"] * 3


def test_a_dashboard_raises_its_limit(site):
    job = site.start("--listen", 0, verb="dashboard", preexec_fn=limited(128, 1024))
    job.until(lambda: "#key=" in job.stdout)
    assert resource.prlimit(job.process.pid, resource.RLIMIT_NOFILE) == (1024, 1024)


def test_the_hard_limit_is_named_and_no_node_is_blamed(site):
    flags = ("--local-nodes", 2, "--nproc-per-node", 2)
    job = site.run(*flags, site.script(CLIENTS), preexec_fn=limited(128, 128), code=1)
    assert ("ran out of file descriptors" in job.stderr, "ulimit -Hn" in job.stderr) == (True, True)
    assert pick(site.report(), "attempts", "retries_used") == (1, 0)
    assert set(site.health().values()) == {"healthy"}


def test_more_ranks_than_the_hard_limit_allows_are_refused(site):
    job = site.run("--nproc-per-node", 64, site.script(""), preexec_fn=limited(128, 128), code=2)
    assert "their hard limit is 128" in job.stderr


def test_managers_that_wait_for_a_descriptor_are_warned_of(server):
    port = free_port()
    server.start("--recover-listen", f"127.0.0.1:{port}", preexec_fn=limited(256, 256))
    with contextlib.ExitStack() as stack:
        for _ in range(129):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(b"PRI")
        server.job.until(lambda: f"port {port} has all the 128 that" in server.job.stderr)
