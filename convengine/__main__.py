"""`python -m convengine` is the `convengine` command."""

import sys

from convengine.cli import main

sys.exit(main())
