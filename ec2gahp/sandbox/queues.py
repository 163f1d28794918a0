"""SQS, kept by moto, with the liberties that a standard queue may take."""

import json
import math
import time
from typing import Any

from ec2gahp.sandbox.backend import Backend
from ec2gahp.sandbox.faults import Faults
from ec2gahp.sandbox.messages import Call, Reply, json_reply, to_xml, xml_reply

MAX_WAIT = 20
_POLL = 0.05


class Queues:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def answer(self, call: Call, faults: Faults) -> Reply:
        if call.action == "SendMessage":
            return self._send(call, faults)
        if call.action == "ReceiveMessage":
            return self._receive(call, faults)
        return self._forward(call)

    def _send(self, call: Call, faults: Faults) -> Reply:
        late = faults.strike("sqs-late", call)
        delay = {"DelaySeconds": math.ceil(late.details.get("seconds", 5))} if late else {}
        if faults.strike("sqs-twice", call):
            self._forward(call, **delay)
        return self._forward(call, **delay)

    def _receive(self, call: Call, faults: Faults) -> Reply:
        if faults.strike("sqs-miss", call):
            nothing = {"ReceiveMessageResponse": {"ReceiveMessageResult": ""}}
            return json_reply({}) if call.speaks_json else xml_reply(to_xml(nothing))
        with self._backend.models("sqs") as sqs:
            queue = sqs.queues.get(_queue_name(call))
            usual_wait = queue.receive_message_wait_time_seconds if queue else 0
            if queue and faults.strike("sqs-shuffle", call):
                faults.random.shuffle(queue._messages)
        wait = int(call.params.get("WaitTimeSeconds", usual_wait))
        # moto would wait with its lock held, and so keep out the very message that it waits for.
        deadline = time.monotonic() + min(wait, MAX_WAIT)
        while queue and not queue.messages and time.monotonic() < deadline:
            time.sleep(_POLL)
        return self._forward(call, WaitTimeSeconds=wait if wait > MAX_WAIT else 0)

    def _forward(self, call: Call, **changes: Any) -> Reply:
        params = call.params | changes
        if call.speaks_json:
            return self._backend.forward(call, json.dumps(params).encode())
        return self._backend.forward_query(call, {"QueueUrl": _queue_name(call), **params})


def _queue_name(call: Call) -> str:
    url: str = call.params.get("QueueUrl", call.target.partition("?")[0])
    return url.rpartition("/")[2]
