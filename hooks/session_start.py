#!/usr/bin/env python3
"""Deliver one part of the page."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
sys.argv[1:1] = ["hook", "start"]
try:
    import vardemem
except ImportError:  # a hook must not break its host, even when vardemem is gone
    import json

    gone = "vardemem is gone, so its memory was not read. Do not assume that it is empty. Install it again."
    context = {"hookEventName": "SessionStart", "additionalContext": gone}
    print(json.dumps({"hookSpecificOutput": context, "systemMessage": gone}))
    sys.exit(0)
vardemem.launch()
