# SPDX-License-Identifier: Apache-2.0
"""The one exception that is shown to users without a traceback."""

import sys
from collections.abc import Callable


class OverlayError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""


def report_errors(action: Callable[[], int | None]) -> int:
    """Return the action's exit status. What a user can fix gets no traceback."""
    try:
        return int(action() or 0)
    except (OverlayError, OSError) as error:
        print(f"vllm-overlay: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
