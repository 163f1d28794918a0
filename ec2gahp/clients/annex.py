"""condor_annex."""

from ec2gahp.aws.gateway import CONFIRMATIONS
from ec2gahp.clients.plain import Policy
from ec2gahp.failures import Failure, Kind
from ec2gahp.lifecycle.context import Context, Launcher
from ec2gahp.model import Peer
from ec2gahp.settings import Settings

# It reads no code in these commands' failures.
_AS_THEY_ARE = ("EC2_VM_START", "EC2_VM_SERVER_TYPE", "S3_UPLOAD")


class AnnexPolicy(Policy):
    CONFIRMATIONS = CONFIRMATIONS

    @staticmethod
    def launcher(settings: Settings) -> Launcher:
        return Launcher(Peer.ANNEX.value)

    def report(
        self, command: str, failure: Failure, context: Context, token: str | None
    ) -> Failure | None:
        unanswered = failure.transient and failure.kind is not Kind.CAPACITY
        if command == "EC2_BULK_START" and (unanswered or failure.in_doubt):
            # It repeats the request for as long as it gets this code. After three other failures
            # it removes the lease, which would leave an earlier attempt's fleet running.
            return failure.replace(code="NEED_CHECK_BULK_START")
        if failure.aws_code and command not in _AS_THEY_ARE:
            # It tells "it exists already" from other failures by this piece of XML.
            return failure.replace(message=f"<Code>{failure.aws_code}</Code> {failure.message}")
        return failure

    def _is_real(self, context: Context, resource: str) -> bool:
        return True  # it names only what it has just made, and it tries only once
