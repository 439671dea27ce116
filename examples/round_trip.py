#!/usr/bin/env python3
"""A pack goes into a prompt, and the reply goes into finalize, in a temporary store.

With no arguments a fixed reply stands in for the model. To use a real one, name a command that reads a prompt:

    python3 examples/round_trip.py claude -p
"""

import subprocess
import sys
import tempfile

from demo import Demo

REQUEST = "The limit is now 20 searches a minute, and pytest passes. Record that, and add a task to tell the hauliers."
REPLY = """Done. Here is the update:

```vem_update v1
{
  "tasks": [{"id": "TASK-001", "status": "done", "evidence": ["pytest: 214 passed"]}],
  "new_tasks": [{"title": "Tell the hauliers about the search limit", "priority": "high"}],
  "changelog_append": ["Limited search to 20 requests a minute"],
  "current_state": "The search limit is live; the hauliers have not been told."
}
```
"""

with tempfile.TemporaryDirectory() as folder:
    demo = Demo(folder)
    demo.show("A task that needs proof", "task", "add", "Limit the search endpoint", "--validation", "pytest")
    prompt = f"{demo.run('pack')}\n{REQUEST}"
    print(f"\n# The prompt: `vardemem pack`, and the request\n{prompt}")
    reply = subprocess.check_output(sys.argv[1:], input=prompt, encoding="utf-8") if sys.argv[1:] else REPLY
    print(f"\n# The reply\n{reply}", end="")
    demo.show("Pipe the reply in", "finalize", given=reply)
    demo.show("What the next session starts with", "hello")
