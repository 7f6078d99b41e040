"""What `Host` needs for bringing checkpoints and outputs into the artifact store."""

from gpusched.remote.checkpoints.pull import Pulled, pull_checkpoint
from gpusched.remote.outputs import Fetched, pull_outputs
from gpusched.remote.source import KeepTrying, Source

__all__ = ["Fetched", "KeepTrying", "Pulled", "Source", "pull_checkpoint", "pull_outputs"]
