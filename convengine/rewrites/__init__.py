"""Ways to turn a problem into others, written once for all devices."""

from convengine.rewrites.as_2d import As2d
from convengine.rewrites.dequantize import Dequantize
from convengine.rewrites.fft import Fft
from convengine.rewrites.flip import DepthToSpace, Flip
from convengine.rewrites.fold import Fold
from convengine.rewrites.layout import ChangeLayout
from convengine.rewrites.lowering import Rewrite
from convengine.rewrites.merge_groups import MergeGroups
from convengine.rewrites.overlap_add import OverlapAdd
from convengine.rewrites.pad_channels import PadChannels
from convengine.rewrites.padding import ExplicitPadding
from convengine.rewrites.prologue import SeparatePrologue
from convengine.rewrites.space_to_batch import SpaceToBatch
from convengine.rewrites.split import Split
from convengine.rewrites.unfuse import Unfuse
from convengine.rewrites.widen import Widen

# Outermost first. An inner problem may use only later rewrites, so no set of them is tried in two
# orders. Those that need temporaries come after Split, whose pieces make the temporaries smaller. Those
# that reshape the problem come before Unfuse, since their last copy can apply the epilogue.
REWRITES: tuple[Rewrite, ...] = (
    SeparatePrologue(),
    As2d(),
    Split(),
    Dequantize(),
    Fft(),
    Widen(),
    OverlapAdd(),
    Fold(),
    SpaceToBatch(),
    DepthToSpace(),
    Flip(),
    MergeGroups(),
    Unfuse(),
    ExplicitPadding(),
    PadChannels(),
    ChangeLayout(),
)
