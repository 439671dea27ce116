#!/usr/bin/env python3
"""Deliver one part of the page."""

import gc
import os
import sys

gc.set_threshold(50_000)  # as the launcher does


def import_folder(top):
    """Through a link, vardemem.py gets a cache that it can trim. See "Bytecode for hooks" in that file."""
    source = top + "/vardemem.py"
    folder = top + "/__pycache__/for-hooks"
    try:
        if os.path.exists(source) and not os.path.exists(folder):
            os.makedirs(folder)
            os.symlink("../../vardemem.py", folder + "/vardemem.py")
        return folder if os.path.samefile(folder + "/vardemem.py", source) else top  # copying may spoil a link
    except OSError:
        return top


sys.path.insert(0, import_folder(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))))
try:
    import vardemem
except ImportError:  # a hook must not break its host, even when vardemem is gone
    import json

    gone = "vardemem is gone, so its memory was not read. Do not assume that it is empty. Install it again."
    context = {"hookEventName": "SessionStart", "additionalContext": gone}
    print(json.dumps({"hookSpecificOutput": context, "systemMessage": gone}))
    sys.exit(0)
vardemem.launch("hook", "start")
