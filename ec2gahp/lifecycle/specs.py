"""What a client asks to have launched."""

import base64
from dataclasses import dataclass, field

from ec2gahp.lifecycle.context import Context
from ec2gahp.wire.codec import to_bytes

MAX_USER_DATA_FILE = 2**20  # EC2 takes 16,384 bytes, other clouds more

Params = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Spec:
    token: str
    params: Params  # of the call, but for the token, the count and the user data
    data: str | None = field(default=None, repr=False)
    data_file: str | None = None
    count: int = 1

    async def with_user_data(self, context: Context, name: str) -> Params:
        """Read late: a repeated START that finds its instance needs no file."""
        data = to_bytes(self.data or "")
        if self.data_file:
            read = context.services.files.read
            what = "user data file"
            data += await context.caller.offload(read, self.data_file, what, MAX_USER_DATA_FILE)
        return self.params | ({name: base64.b64encode(data).decode()} if data else {})
