#!/usr/bin/env python3
"""Record the work that no entry tells of."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
sys.argv[1:1] = ["hook", "end"]
try:
    import vardemem
except ImportError:  # a hook must not break its host, even when vardemem is gone
    sys.exit(0)
vardemem.launch()
