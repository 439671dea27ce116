#!/usr/bin/env python3
"""Apply the turn's updates, and ask for a diary entry when one is owed."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
sys.argv[1:1] = ["hook", "stop"]
try:
    import vardemem
except ImportError:  # a hook must not break its host, even when vardemem is gone
    sys.exit(0)
vardemem.launch()
