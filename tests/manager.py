"""A client of ClusterD's Recover protocol, in the style of either of MindCluster's own.

Its messages are made from the protocol's tables, and not from the server's .proto file.
"""

import contextlib
import itertools
import queue
import threading
import time

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from rig import TIMEOUT_S, until

# The fields, from number 1 on. Without a type, one is a string; `*` repeats it.
MESSAGES = {
    "Status": "code:int32 info",
    "ClientInfo": "jobId role",
    "FaultRank": "rankId faultType",
    "Signal": "uuid jobId signalType actions* faultRanks*:FaultRank changeStrategy timeout:int64 "
    "nodeRankIds* extraParams",
    "ReportStopComplete": "jobId status:Status faultRanks*:FaultRank",
    "ReportRecoverStrategy": "jobId faultRanks*:FaultRank strategies*",
    "ReportRecoverStatus": "jobId status:Status strategy isolateRankIds*",
    "ReportProcessFault": "jobId faultRanks*:FaultRank",
    "Entry": "key value",
    "Influence": "nodeName nodeSN deviceIds*:int32",
    "Fault": "faultId faultType faultCode faultTime:int64 assertion faultLocation*:Entry "
    "influence*:Influence description",
    "SendPublicFault": "id timestamp:int64 version resource faults*:Fault",
}
SEPARATE, SICK = "220001001", "010001001"
ALL = ["retry", "recover", "downgrade", "dump", "exit"]
NUMBERS = itertools.count()


def compile_messages():
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"": field.TYPE_STRING, "int32": field.TYPE_INT32, "int64": field.TYPE_INT64}
    file = descriptor_pb2.FileDescriptorProto(name="client.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(fields.split(), 1):
            own, _, kind = text.partition(":")
            message.field.add(
                name=own.rstrip("*"),
                number=number,
                label=field.LABEL_REPEATED if "*" in own else field.LABEL_OPTIONAL,
                type=scalars.get(kind, field.TYPE_MESSAGE),
                type_name=None if kind in scalars else f".{kind}",
            )
    described = descriptor_pool.DescriptorPool().Add(file).message_types_by_name
    return {name: message_factory.GetMessageClass(own) for name, own in described.items()}


WIRE = compile_messages()


def dial(address, credentials=None):
    options = {
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
        "grpc.initial_reconnect_backoff_ms": 100,
        "grpc.max_reconnect_backoff_ms": 100,
        # As the Python client does.
        "grpc.keepalive_time_ms": 3000,
        "grpc.keepalive_permit_without_calls": 1,
    }.items()
    if credentials:
        return grpc.secure_channel(address, credentials, options)
    return grpc.insecure_channel(address, options)


def call(channel, method, **fields):
    service = "PubFault" if method == "SendPublicFault" else "Recover"
    request = WIRE.get(method, WIRE["ClientInfo"])(**fields).SerializeToString()
    reply = channel.unary_unary(f"/{service}/{method}")(request, timeout=TIMEOUT_S)
    return WIRE["Status"].FromString(reply)


def subscribe(channel, **fields):
    path, request = "/Recover/SubscribeProcessManageSignal", WIRE["ClientInfo"](**fields)
    stream = channel.unary_stream(path, response_deserializer=WIRE["Signal"].FromString)
    return stream(request.SerializeToString())


def public_fault(node, code=SEPARATE, devices=(0,), kind="Node", assertion="occur", **fields):
    now = int(time.time() * 1000)
    fault = {
        "faultId": f"fault-of-{node}-{code}",
        "faultType": kind,
        "faultCode": code,
        "faultTime": now,
        "assertion": assertion,
        "influence": [{"nodeName": node, "deviceIds": list(devices)}],
        **fields,
    }
    heading = {"id": f"request-{next(NUMBERS)}", "timestamp": now, "version": "1.0"}
    return {**heading, "resource": "CCAE", "faults": [fault]}


def describe(signal):
    """As in `changeStrategy recover [change_strategy] ranks=2/1,3/1 pods=1`."""
    ranks = sorted((int(own.rankId), int(own.faultType)) for own in signal.faultRanks)
    pods = sorted(map(int, signal.nodeRankIds))
    parts = [
        signal.signalType,
        signal.changeStrategy,
        f"[{','.join(signal.actions)}]",
        ranks and "ranks=" + ",".join(f"{rank}/{kind}" for rank, kind in ranks),
        pods and "pods=" + ",".join(map(str, pods)),
        signal.timeout and f"timeout={signal.timeout}",
        signal.extraParams,
    ]
    return " ".join(filter(None, parts))


class Manager:
    """Keeps itself subscribed, and leaves the answers to the test."""

    def __init__(self, address, job, style="python", credentials=None):
        self.address, self.job, self.credentials = address, job, credentials
        self.is_go = style == "go"
        self.role = "taskd" if self.is_go else "master agent"
        self.channel = dial(address, credentials)
        self.heard, self.latest, self.uuids = queue.Queue(), None, []
        # How many subscriptions there have been, and how many of them the server has ended.
        self.subscriptions, self.endings = 0, 0
        self.stream, self.closed = None, threading.Event()
        for work in [self._listen, self._look][: 1 + self.is_go]:
            threading.Thread(target=work, daemon=True).start()
        until(lambda: self.subscriptions, "a subscription")

    def _listen(self):
        while not self.closed.is_set():
            with contextlib.suppress(grpc.RpcError, ValueError):
                own = {"jobId": self.job, "role": self.role}
                if all(call(self.channel, step, **own).code == 0 for step in ("Init", "Register")):
                    self._follow(subscribe(self.channel, **own))
            self.closed.wait(0.05)

    def _follow(self, stream):
        self.stream = stream
        stream.initial_metadata()
        self.subscriptions += stream.is_active()
        for signal in stream:
            self.latest = signal
            if not self.is_go:
                self._take(signal)
        self.endings += 1

    def _look(self):
        """The Go client keeps only its latest signal."""
        read = None
        while not self.closed.wait(0.1):
            if (signal := self.latest) is not read:
                self._take(read := signal)

    def _take(self, signal):
        begins = signal.signalType in ("stopTrain", "preExitProcess", "saveAndExit")
        is_repeat = self.is_go and begins and signal.uuid in self.uuids
        if signal.signalType != "keep-alive" and signal.jobId == self.job and not is_repeat:
            self.uuids.append(signal.uuid)
            self.heard.put(signal)

    def close(self):
        self.closed.set()
        self.channel.close()

    def hear(self):
        return describe(self.heard.get(timeout=TIMEOUT_S))

    def report(self, method, **fields):
        if not self.is_go:
            return call(self.channel, method, jobId=self.job, **fields).code
        with dial(self.address, self.credentials) as channel:
            return call(channel, method, jobId=self.job, **fields).code

    def fault(self, *ranks, kind=1):
        faults = [{"rankId": str(rank), "faultType": str(kind)} for rank in ranks]
        return self.report("ReportProcessFault", faultRanks=faults)

    def stopped(self, code=0):
        return self.report("ReportStopComplete", status={"code": code})

    def offer(self, *strategies):
        return self.report("ReportRecoverStrategy", strategies=strategies)

    def status(self, strategy, code=0, isolate=()):
        fields = {"strategy": strategy, "isolateRankIds": list(map(str, isolate))}
        return self.report("ReportRecoverStatus", status={"code": code}, **fields)

    def open_round(self, *offer):
        """From `stopTrain` on. Returns `globalFault`, and the strategy that is chosen."""
        assert self.hear().startswith("stopTrain [stop_train] ranks=")
        self.stopped()
        faults = self.hear()
        self.offer(*offer or ALL)
        return faults, self.hear()

    def succeed(self, strategy):
        """Ends the round, whose stream must then end too."""
        endings, subscriptions = self.endings, self.subscriptions
        assert self.status(strategy) == 0
        until(lambda: self.endings > endings and self.subscriptions > subscriptions, "a new stream")
