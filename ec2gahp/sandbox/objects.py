"""Objects, kept by moto."""

from ec2gahp.sandbox.backend import Backend
from ec2gahp.sandbox.faults import Faults
from ec2gahp.sandbox.messages import Call, Reply


class Objects:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def answer(self, call: Call, _: Faults) -> Reply:
        return self._backend.forward(call)
