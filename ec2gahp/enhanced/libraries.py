"""The status hook's script spares Python the search for libraries, which most polls do not need."""

import sys


def find() -> None:
    """Call this before the status hook imports anything that needs one."""
    if sys.flags.no_site:
        import site

        site.main()
