class HarnessError(Exception):
    """A failure whose message tells the user the cause; shown without a traceback."""


class ServerGone(HarnessError):
    """The server cannot be reached, or went away."""


class WorkflowFailed(HarnessError):
    """ComfyUI rejected the workflow, or a node in it raised."""
