"""The agent's c10d store, against torch's own client."""

import os
import socket

from rig import DDP, free_port


def test_every_call_is_answered_as_torchs_own_server_answers_it(site):
    site.script("""
        import threading
        from datetime import timedelta
        from torch.distributed import TCPStore

        def exercise(port):
            connect = lambda: TCPStore("localhost", port, is_master=False, timeout=timedelta(seconds=60))
            store, other = connect(), connect()
            brief = timedelta(milliseconds=50)
            def meanwhile(action, then):
                threading.Timer(0.05, action).start()
                return then()
            calls = [
                ("set", "a", "1"), ("get", "a"), ("set", "empty", ""), ("get", "empty"),
                ("set", "big", b"\\0\\xff" * 2_000_000), lambda: hash(store.get("big")),
                ("add", "n", 5), ("add", "n", -7), ("get", "n"), ("add", "a", 2**40),
                ("compare_set", "c", "x", "y"), ("compare_set", "c", "", "y"),
                ("compare_set", "c", "x", "z"), ("compare_set", "c", "y", "z"),
                ("append", "c", "!"), ("append", "new", "?"), ("multi_get", ["c", "new"]),
                ("multi_set", ["p", "q"], ["1", "2"]), ("check", ["p", "q"]), ("check", ["p", "no"]),
                ("delete_key", "p"), ("delete_key", "p"), ("num_keys",),
                ("wait", ["q", "no"], brief), ("get", "q"),
                lambda: meanwhile(lambda: other.set("late", "here"), lambda: store.get("late")),
                ("queue_len", "jobs"), ("queue_pop", "jobs", False), ("queue_push", "jobs", "1"),
                ("queue_push", "jobs", "2"), ("check", ["jobs"]), ("queue_len", "jobs"),
                ("queue_pop", "jobs"), ("queue_pop", "jobs"), ("check", ["jobs"]),
                lambda: meanwhile(lambda: other.queue_push("jobs", "3"), lambda: store.queue_pop("jobs")),
                ("barrier", "alone", 1), ("barrier", "short", 2, brief),
                lambda: meanwhile(lambda: other.barrier("both", 2), lambda: store.barrier("both", 2)),
                lambda: sorted(store.list_keys()), lambda: store.clone().get("q"),
            ]
            for call in calls:
                try:
                    yield call() if callable(call) else getattr(store, call[0])(*call[1:])
                except (RuntimeError, AttributeError) as error:
                    yield type(error).__name__

        reference = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        print(list(exercise(reference.port)))
        print(list(exercise(int(os.environ["MASTER_PORT"]))))
    """)
    theirs, ours = site.run("--max-restarts", 0, "train.py").stdout.splitlines()
    assert "b'here'" in theirs
    assert ours == theirs


def test_random_calls_are_answered_as_torchs_own_server_answers_them(site):
    site.script("""
        import random
        from torch.distributed import TCPStore
        reference = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        ports = [reference.port, int(os.environ["MASTER_PORT"])]
        stores = [TCPStore("localhost", port, is_master=False) for port in ports]
        rng = random.Random(0)
        for _ in range(3000 * int(sys.argv[1])):
            key, other, queue = rng.choice(["a", "b", "", "é/"]), rng.choice("ab"), rng.choice("qr")
            value, wanted = rng.choices(["", "0", "-7", "x", "é"], k=2)
            exists = stores[0].check([key, other])
            name, *arguments = rng.choice([
                ("set", key, value), ("append", key, value), ("compare_set", key, wanted, value),
                ("delete_key", key), ("check", [key, queue]), ("multi_set", [key, other], [value, wanted]),
                ("multi_get", [key, other]) if exists else ("num_keys",),
                ("add", "n", rng.randint(-(2**40), 2**40)), ("set", "n", rng.choice(["5", "-0", " 12", "+3"])),
                ("queue_push", queue, value), ("queue_len", queue),
                ("queue_pop", queue) if stores[0].queue_len(queue) else ("check", []),
            ])
            theirs, ours = (getattr(store, name)(*arguments) for store in stores)
            assert ours == theirs, (name, arguments, theirs, ours)
    """)
    site.run("--max-restarts", 0, "train.py", os.environ.get("REMUSTER_FUZZ", 1))


def test_no_key_outlives_its_attempt_and_every_restart_trains(site):
    site.script(
        DDP,
        """
        store = dist.distributed_c10d._get_default_store()
        assert store.add(f"visits-{RANK}", 1) == 1
        step()
        mark(f"stepped-{ATTEMPT}-{RANK}")
        dist.barrier()
        if ATTEMPT < 20:
            die() if RANK == ATTEMPT % 2 else time.sleep(600)
        """,
    )
    # The port is fixed, so it is the store that must be new.
    site.run("--nproc-per-node", 2, "--max-restarts", 20, "--master-port", free_port(), "train.py")
    assert len(list(site.path.glob("stepped-*"))) == 42
    assert site.starts() == ["cold"] + ["warm"] * 20


def test_a_script_may_make_its_own_store_on_the_master_port(site):
    site.script("""
        import torch.distributed as dist
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(host, port, world_size=2, is_master=RANK == 0)
        store.set(f"from-{RANK}", "hello")
        assert store.get(f"from-{1 - RANK}") == b"hello"
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=RANK, world_size=2)
        dist.barrier()
    """)
    site.run("--nproc-per-node", 2, "--max-restarts", 0, "train.py")


def test_the_port_can_be_left_to_the_ranks(site):
    site.script("""
        import socket
        socket.create_server(("", int(os.environ["MASTER_PORT"])))
        print(os.environ["TORCHELASTIC_USE_AGENT_STORE"])
    """)
    assert (
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
        in site.run("--max-restarts", 0, "train.py", code=1).stderr
    )
    assert site.run("train.py", env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}).stdout == "False\n"


def test_a_client_that_talks_nonsense_is_dropped_and_harms_nobody(site):
    job = site.start(site.script("mark('port', os.environ['MASTER_PORT']); wait_for('go')"))
    address = ("127.0.0.1", int(job.marked("port")))
    validate = b"\0" + (0x3C85F7CE).to_bytes(4, "little")
    for nonsense in (b"GET /", validate + b"\x63", validate + b"\x01" + b"\xff" * 8):
        with socket.create_connection(address) as client:
            client.sendall(nonsense)
            assert client.recv(1) == b""
    with socket.create_connection(address) as client:
        client.sendall(validate + b"\x0dping")
        assert client.recv(4) == b"ping"


def test_eight_jobs_at_once_do_not_meet(site):
    site.script("""
        mark(f"port-{os.environ['MASTER_PORT']}")
        wait_for("go")
    """)
    jobs = [site.start("train.py") for _ in range(8)]
    jobs[0].until(lambda: len([p for p in site.path.glob("port-*") if not p.suffix]) == 8)
    (site / "go").touch()
    for job in jobs:
        job.wait()
    assert site.call("jobs").stdout.count("Completed") == 8
