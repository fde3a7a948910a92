"""Ways to turn a problem into others, written once for all devices."""

from convengine.rewrites.as_2d import As2d
from convengine.rewrites.layout import ChangeLayout
from convengine.rewrites.lowering import Rewrite
from convengine.rewrites.padding import ExplicitPadding
from convengine.rewrites.split import Split
from convengine.rewrites.unfuse import Unfuse
from convengine.rewrites.widen import Widen

# Outermost first. An inner problem may use only later rewrites, so no set of them is tried in two
# orders. Those that need temporaries come after Split, whose pieces make the temporaries smaller.
REWRITES: tuple[Rewrite, ...] = (As2d(), Split(), Widen(), Unfuse(), ExplicitPadding(), ChangeLayout())
