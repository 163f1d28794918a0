"""The sign of life for the backstop in the user data, which deletes it and expects it back."""

import os


def beat() -> None:
    if not os.path.exists("alive"):
        os.close(os.open("alive", os.O_CREAT | os.O_WRONLY, 0o600))
