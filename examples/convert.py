"""Turn beads' issues.jsonl, or the MCP memory server's memory.jsonl, into lines that `vardemem import` reads.

usage: python3 convert.py FILE | vardemem import -

Issues become tasks. Observations and relations become facts, dated by the file. Run again, it adds only what is new.
"""

import datetime
import hashlib
import json
import os
import sys

STATUSES = {"in_progress": "in-progress", "blocked": "blocked", "deferred": "backlog", "closed": "done"}
PRIORITIES = {0: "critical", 1: "high", 2: "medium"}


def id_of(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]


def issue_records(issue):
    """The task as it was made, and as it now stands."""
    key = id_of("beads", issue["id"])
    title = f"{issue['title']} ({issue['id']})"
    texts = [issue.get(name) for name in ("description", "design", "acceptance_criteria", "notes", "close_reason")]
    texts += [comment.get("text") for comment in issue.get("comments") or []]
    links = [(link.get("type"), id_of("beads", link["depends_on_id"])) for link in issue.get("dependencies") or []]
    fields = {
        "title": title,
        "description": "\n".join(filter(None, texts)),
        "status": STATUSES.get(issue.get("status"), "todo"),
        "priority": PRIORITIES.get(issue.get("priority", 2), "low"),
        "assignee": issue.get("assignee", ""),
        "tags": issue.get("labels") or [],
        "depends_on": [other for kind, other in links if kind == "blocks"],
        "parent_id": next((other for kind, other in links if kind == "parent-child"), ""),
    }
    made = issue["created_at"]
    yield {"id": key, "date": made, "type": "task", "text": f"Added {title}", "data": {"set": {"title": title}}}
    text = f"{title} is {fields['status']}\n{fields['description']}".strip()
    data = {"key": key, "set": fields}
    yield {"id": id_of(data), "date": issue.get("updated_at", made), "type": "task", "text": text, "data": data}


def fact_records(row, day):
    if "relationType" in row:
        names = [row["from"], row["to"]]
        texts = [f"{row['from']} {row['relationType']} {row['to']}"]
    else:
        names = [row["name"]]
        subject = f"{row['name']} ({row['entityType']})"
        texts = [f"{subject}: {observation}" for observation in row["observations"]] or [subject]
    for text in texts:
        yield {"id": id_of(text), "date": day, "type": "fact", "text": text, "entities": names}


def main(path):
    day = datetime.date.fromtimestamp(os.path.getmtime(path)).isoformat()
    with open(path, encoding="utf-8-sig") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    records = [
        record
        for row in rows
        if row.get("status") != "tombstone"
        for record in (issue_records(row) if "title" in row else fact_records(row, day))
    ]
    sys.stdout.writelines(json.dumps(record) + "\n" for record in records)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1])
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"{sys.argv[1]} is not a file of beads or of the MCP memory server ({error!r}). Check the path.")
