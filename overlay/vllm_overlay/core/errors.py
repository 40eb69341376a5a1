# SPDX-License-Identifier: Apache-2.0
"""The one exception that is shown to users without a traceback."""


class OverlayError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""
