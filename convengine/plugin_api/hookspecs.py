"""The hooks that a plugin implements."""

from collections.abc import Iterable

import pluggy

from convengine.plugin_api.kernel import Backend

GROUP = "convengine"  # The pluggy project and the entry-point group.

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def convengine_backends() -> Iterable[Backend]:
    """Returns the plugin's backends. It is called once for each engine."""
    return ()
