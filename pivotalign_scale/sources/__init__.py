"""From images in any known layout to a prepared set."""

from pivotalign_scale.sources.preparing import prepare
from pivotalign_scale.sources.summary import Summary

__all__ = ["Summary", "prepare"]
