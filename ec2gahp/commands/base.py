"""What every command is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from ec2gahp.failures import Failure
from ec2gahp.model import Account, Peer
from ec2gahp.wire.fields import wire

if TYPE_CHECKING:
    from ec2gahp.commands.context import Context

# A success's fields. A listing brings them as bytes, escaped already, each after a space.
Result: TypeAlias = Sequence[str | None] | bytes


@dataclass(frozen=True, kw_only=True)
class Command:
    """A subclass's docstring is its sentence of help, and its fields are its arguments."""

    NAME: ClassVar[str]
    RESULT: ClassVar[str] = ""  # a success's fields, in the notation of usage lines
    COLUMNS: ClassVar[tuple[str, ...]] = ()  # if those fields are the rows of a table

    url: str = wire("the service's URL")
    access_key_file: str = wire("a file with the access key, or `FROM INSTANCE`")
    secret_key_file: str = wire("a file with the secret key, or `FROM INSTANCE`")

    @property
    def account(self) -> Account:
        return Account(self.url, self.access_key_file, self.secret_key_file)

    async def run(self, context: "Context") -> Result:
        raise NotImplementedError

    def report(self, failure: Failure, context: "Context") -> Failure | None:
        """The failure as the client should hear it; None for a bare `id 1`."""
        if context.services.peer is Peer.ANNEX and failure.aws_code:
            # condor_annex tells "it exists already" from other failures by this piece of XML.
            return failure.replace(message=f"<Code>{failure.aws_code}</Code> {failure.message}")
        return failure
