#!/usr/bin/env python3
"""vardemem: memory for long-running AI agents."""

from __future__ import annotations

import json
import os
import re
import sys
import time
import zlib

TYPE_CHECKING = False  # importing typing would cost every command more than most of them take
if TYPE_CHECKING:
    import argparse
    import sqlite3
    from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
    from typing import Any, NoReturn

    Data = dict[str, Any]

VERSION = "0.1.0"
FORMAT = 1


# ======================================================================================================================
# Errors: what a user is told when vardemem will not go on
# ======================================================================================================================


class Refusal(Exception):
    """A request that was not carried out. The message gives the cause, then the remedy."""

    status = 1


class Misuse(Refusal):
    """A request that is not well formed."""

    status = 2


def explain(error: Exception) -> str:
    """Any expected failure as a cause and a remedy."""
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror or error}. Check the path, its permissions and the free space, then try again."
    return str(error)


def choose(value: str, options: Collection[str], what: str) -> str:
    """The option that `value` spells, in any letter case."""
    plain = value.strip().lower()
    if plain not in options:
        raise Refusal(f"{clip(value, 60)!r} is not a known {what}. Use one of: {', '.join(options)}.")
    return plain


# ======================================================================================================================
# Text: making it safe to show, and fitting it to a budget
# ======================================================================================================================

CONTROLS = [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
AS_SPACES = dict.fromkeys([*CONTROLS, *range(0x202A, 0x202F), *range(0x2066, 0x206A)], " ")


def size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "replace"))


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON and command lines can carry but no file can hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def one_line(text: str) -> str:
    """Text that can neither start a new line nor drive a terminal."""
    return " ".join((text if text.isprintable() else text.translate(AS_SPACES)).split())


def printable(text: str) -> str:
    """Text for a terminal or a prompt: newlines and tabs stay, and other controls are spelt out."""
    if text.replace("\n", "").isprintable():
        return text
    return text.translate({code: f"\\u{code:04x}" for code in AS_SPACES if code not in (9, 10)})


def indent(text: str, margin: str = "  ") -> str:
    return margin + printable(text).replace("\n", "\n" + margin)


def clip(text: str, limit: int) -> str:
    """At most `limit` bytes of text, ending in an ellipsis if any is missing."""
    if len(text) <= limit and size(text) <= limit:
        return text
    start = text[:limit].encode("utf-8", "replace")[: max(limit - 3, 0)].decode("utf-8", "ignore")
    whole_words = start.rpartition(" ")[0]
    return (whole_words if len(whole_words) > len(start) * 0.8 else start) + "…"


def excerpt(text: str, limit: int, command: str) -> str:
    """The start of a text on one line, with a count of what is cut and the command that shows it."""
    line = one_line(text)
    start = clip(line, limit)
    return line if start == line else f"{start} (+{size(line) - size(start) + 3} bytes: {command})"


def headline(text: str, limit: int = 200) -> str:
    """A text's first line, without the marks of a Markdown heading or bullet."""
    line = one_line(text.lstrip()[: limit * 4].partition("\n")[0])
    mark, _, rest = line.partition(" ")
    return clip(rest if rest and (mark in ("-", "*") or not mark.strip("#")) else line, limit)


class Budget:
    """The lines and bytes that are left to spend."""

    def __init__(self, lines: int, room: int) -> None:
        self.lines, self.room = lines, room

    def spend(self, text: str, force: bool = False) -> bool:
        lines, room = self.lines - text.count("\n") - 1, self.room - size(text) - 1
        if force or (lines >= 0 and room >= 0):
            self.lines, self.room = lines, room
            return True
        return False

    def take(self, texts: Iterable[str]) -> list[str]:
        """The leading texts that fit."""
        taken = []
        for text in texts:
            if not self.spend(text):
                break
            taken.append(text)
        return taken


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def to_json(value: object, spaces: int | None = None) -> str:
    """JSON that keeps letters readable, and escapes whatever some reader would take for the end of a line."""
    text = json.dumps(value, ensure_ascii=False, indent=spaces)
    if text.isascii() or text.isprintable():
        return text
    return well_formed(text).translate({code: f"\\u{code:04x}" for code in CONTROLS if code > 0x20})


def shell_word(text: str) -> str:
    import shlex

    return shlex.quote(text)


def fingerprint(*parts: str) -> str:
    """An id that depends on the parts alone, so that every clone and every run arrives at the same one."""
    import hashlib

    return hashlib.sha256("\0".join(parts).encode("utf-8", "replace")).hexdigest()[:12]


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode('utf-8', 'replace')):08x}"


# ======================================================================================================================
# Dates: local days, their calendar numbers, and instants
# ======================================================================================================================

MONTHS = "january february march april may june july august september october november december".split()
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:[a-z]*[yhletr])?\\.?"
DATE_SPELLINGS = (  # a pattern, and which of its groups hold the year, the month and the day
    (r"(?<!\d)(\d{4})[-_/.](\d\d?)[-_/.](\d\d?)(?!\d)", (1, 2, 3)),
    (r"(?<![\da-z])((?:19|20)\d\d)([01]\d)([0-3]\d)(?![\da-su-z])", (1, 2, 3)),
    (rf"(?<![a-z]){MONTH}[-_ ](\d\d?)(?:st|nd|rd|th)?[-_, ]+(\d{{4}})(?!\d)", (3, 1, 2)),
    (rf"(?<!\d)(\d\d?)(?:st|nd|rd|th|\.)?[-_ ](?:of )?{MONTH}[-_, ]+(\d{{4}})(?!\d)", (3, 2, 1)),
)


def day_number(day: str) -> int:
    import datetime

    return datetime.date.fromisoformat(day).toordinal()


def day_name(number: int) -> str:
    import datetime

    return datetime.date.fromordinal(number).isoformat()


def is_day(text: str) -> bool:
    try:
        return day_name(day_number(text)) == text
    except ValueError:
        return False


def month_number(name: str) -> int:
    return int(name) if name.isdigit() else [month[:3] for month in MONTHS].index(name[:3]) + 1


def find_day(text: str) -> str | None:
    """The first date in a text that can be read only one way, as YYYY-MM-DD. It may not exist in the calendar."""
    for pattern, order in DATE_SPELLINGS:
        if match := re.search(pattern, text.lower()):
            year, month, day = match.group(*order)
            return f"{int(year):04}-{month_number(month):02}-{int(day):02}"
    return None


def parse_day(text: str, today: str = "9999-12-31") -> str:
    """The day that a user means, which must exist and be no later than `today`."""
    day = text if is_day(text) else find_day(text[:60])
    if day is None:
        raise Refusal(f"{clip(text, 60)!r} is not a date that can be read only one way. Write it as YYYY-MM-DD.")
    if day is not text and not is_day(day):
        raise Refusal(f"{day} is not a day in the calendar. Give a real date, as YYYY-MM-DD.")
    if day > today:
        raise Refusal(f"{day} is in the future. Give today ({today}) or an earlier day.")
    return day


def parse_range(text: str) -> tuple[str, str]:
    first, dots, last = text.strip().partition("..")
    first, last = parse_day(first), parse_day(last if dots else first)
    if first > last:
        raise Refusal(f"{first}..{last} runs backwards. Write {last}..{first}.")
    return first, last


def range_name(first: str, last: str) -> str:
    return first if first == last else f"{first}..{last}"


def local_time(instant: int) -> tuple[str, str]:
    """The local day and time of day of an instant. Instants are microseconds since 1970."""
    moment = time.localtime(instant // 10**6)
    offset = time.strftime("%z", moment)
    clock = f"{time.strftime('%H:%M:%S', moment)}.{instant % 10**6:06}{offset[:3]}:{offset[3:5]}"
    return time.strftime("%Y-%m-%d", moment), clock


def instant_of(stamp: str) -> int:
    """The instant of an ISO date and time. Raises ValueError."""
    import datetime

    return round(datetime.datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp() * 10**6)


def parse_time(day: str, text: str) -> str:
    """A time of day as people write it, in the journal's form. Without an offset it is local time."""
    match = re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)? ?([ap]m)? ?(z|utc|[-+]\d\d:?\d\d)?", text.lower())
    try:
        if not match:
            raise ValueError(text)
        hour, minute, second, fraction, half, zone = match.groups("")
        hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
        clock = f"{hours:02}:{minute}:{second or '00'}.{fraction[:6]:0<6}"
        offset = "+00:00" if zone.isalpha() else zone and f"{zone[:3]}:{zone[-2:]}"
        instant = instant_of(f"{day}T{clock}{offset}")
        return clock + (offset or local_time(instant)[1][-6:])
    except (ValueError, OverflowError):
        raise Refusal(f"{clip(text, 60)!r} is not a time of day. Write it as HH:MM or HH:MM:SS+01:00.") from None


# ======================================================================================================================
# Secrets: what is masked before anything is stored
# ======================================================================================================================

# A value that is named as a secret, and that is neither a placeholder nor a piece of code.
NAMED_VALUE = (
    r"""\\?["']?[ \t]{0,3}(?:[:=]|=>|:=| is )[ \t]{0,3}\\?["']?"""
    r"""((?=[^\s"'\\]{0,200}\d)(?=[^\s"'\\]{0,200}[a-z])(?![$<{%/~])[^\s"'`\\,;()\[\]]{8,})(?![^\s"'`\\,;)\]])"""
)
NOT_AN_ID = r"(?![^\n]{1,12}?\b(?:[0-9a-f]{8}-[0-9a-f]{4}-|[0-9a-f]{7,12}\b|[0-9a-f]{40}\b))"
SECRETS = (  # what it is, lower-case hints that spare most texts the pattern, and a pattern whose group is the secret
    (
        "private key",
        ("private key",),
        r"(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:(?:[^-]|-(?!----)){0,20000}-----END [A-Z ]{0,50}-----"
        r"|(?:(?:\s|\\n){1,20}[A-Za-z0-9+/=]{16,})+))",
    ),
    ("password", ("://",), r"""://[^\s:/@]{0,200}:(?![$<{\[]|\d+[/?#,"'])([^\s/"]{1,200})@(?=[\w\[])"""),
    ("API key", ("sk-",), r"(?<![\w-])(sk-(?:ant-[\w-]{16,}|(?=[\w-]{0,80}(?:[A-Z]|[a-z0-9]{20}))[\w-]{20,}))"),
    ("API key", ("k_live_", "k_test_", "whsec_"), r"\b((?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{16,})"),
    ("API key", ("akia", "asia"), r"\b((?:AKIA|ASIA)[A-Z0-9]{16})\b"),
    ("API key", ("aiza",), r"\b(AIza[\w-]{30,})"),
    ("token", ("ghp_", "gho_", "ghs_", "ghu_", "ghr_", "github_pat_"), r"\b((?:gh[pousr]|github_pat)_\w{20,})"),
    ("token", ("glpat-", "xox", "pypi-"), r"\b((?:glpat-|xox[abeprs]-|pypi-AgE)[\w-]{16,})"),
    ("token", ("npm_", "hf_", "gsk_", "xai-"), r"\b((?:npm_|hf_|gsk_|xai-)[A-Za-z0-9]{30,})"),
    ("token", ("hooks.slack.com",), r"hooks\.slack\.com/services/([\w/]{20,})"),
    ("token", ("eyj",), r"(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})"),
    ("token", ("bearer ",), r"(?i)\bbearer ((?=[\w.~+/-]{0,200}\d)[\w.~+/-]{20,}=*)"),
    ("password", ("basic ",), r"""(?i)authorization["']?: ?["']?basic ([A-Za-z0-9+/]{8,}=*)"""),
    ("password", ("passw",), rf"(?i)passw(?:or)?d{NAMED_VALUE}"),
    ("secret", ("secret", "key"), rf"(?i)(?:secret|(?:api|secret|access|private|account)[_ -]?key){NAMED_VALUE}"),
    ("token", ("token",), rf"(?i)token{NOT_AN_ID}{NAMED_VALUE}"),
)
SECRET_HINTS = [(hint, what, pattern) for what, hints, pattern in SECRETS for hint in hints]


def mask(text: str, found: list[str]) -> str:
    """Text that is fit to store: well formed, with its secrets masked. What they were is added to `found`."""
    text = well_formed(text)
    lower = text.lower()
    for what, pattern in [(what, pattern) for hint, what, pattern in SECRET_HINTS if hint in lower]:
        kept, start = [], 0
        for match in re.finditer(pattern, text):
            kept += [text[start : match.start(1)], f"[masked {what}]"]
            start = match.end(1)
            found.append(what)
        text = "".join(kept) + text[start:]
    return text


def mask_all(value: Any, found: list[str]) -> Any:
    """Any JSON value, with every string in it masked."""
    if isinstance(value, str):
        return mask(value, found)
    if isinstance(value, list):
        return [mask_all(item, found) for item in value]
    if isinstance(value, dict):
        return {mask(key, found): mask_field(key, item, found) for key, item in value.items()}
    return value


def mask_field(key: str, value: Any, found: list[str]) -> Any:
    """A field's name may be all that marks its value as a secret."""
    if isinstance(value, str) and key.lower().endswith(("password", "secret", "key", "token")):
        return mask(f"{key}={value}", found).partition("=")[2]
    return mask_all(value, found)


# ======================================================================================================================
# Entries: the journal's format, written and read
# ======================================================================================================================

ENTRY_LIMIT = 2**20
DIARY_TYPES = ("note", "fact", "skill", "decision", "correction")  # what the spine is made of
BOOKKEEPING_TYPES = ("task", "cycle", "state", "context")  # in the spine only on a day that has nothing else
QUIET_TYPES = ("episode", "message", "ack", "proposal", "review", "redaction", "update")  # never in the spine
ENTRY_TYPES = DIARY_TYPES + BOOKKEEPING_TYPES + QUIET_TYPES
ENTRY_FIELDS = {  # the optional fields. Lists hold strings, and a link is RELATION:ID
    "tags": list,
    "entities": list,
    "links": list,
    "importance": int,
    "confidence": int,
    "reason": str,
    "actor": str,
    "session": str,
    "automatic": bool,
    "redacted": bool,
    "data": dict,
}
OPENER, CLOSER = "<!-- entry ", "<!-- end "
CONFLICT_MARKERS = ("<<<<<<< ", "||||||| ", ">>>>>>> ")


class Entry:
    """One record in the journal. An entry that has no time yet is given one as it is written."""

    __slots__ = ("day", "fields", "id", "text", "time", "type")

    def __init__(self, type: str, text: str, fields: Data, day: str = "", time: str = "", id: str = "") -> None:
        self.type, self.text, self.fields, self.day, self.time = type, text, fields, day, time
        self.id = id or os.urandom(6).hex()

    @property
    def data(self) -> Data:
        data: Data = self.fields.get("data", {})
        return data

    @property
    def instant(self) -> int:
        return instant_of(f"{self.day}T{self.time}")

    def record(self) -> Data:
        """The entry as `show --json` and `export` give it."""
        return {"id": self.id, "date": self.day, "time": self.time, "type": self.type, "text": self.text, **self.fields}


def is_id(text: object) -> bool:
    return isinstance(text, str) and len(text) == 12 and not text.strip("0123456789abcdef")


def present(**fields: Any) -> Data:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value}


def misfit_field(fields: Data) -> str | None:
    """The name of a field whose value has the wrong shape."""
    for name, value in fields.items():
        shape = ENTRY_FIELDS.get(name)
        if type(value) is not shape or (shape is int and not 1 <= value <= 5):
            return name
        if shape is list and not all(isinstance(item, str) for item in value):
            return name
    return None


def check_entry(entry: Entry) -> None:
    if not entry.text.strip():
        raise Refusal("There is no text to record. Give it as an argument, or give - and send it on standard input.")
    length = size(entry.text) + (size(to_json(entry.fields)) if entry.fields.keys() - {"actor", "session"} else 0)
    if length > ENTRY_LIMIT:
        raise Refusal(f"The entry is {length:,} bytes, over the limit of 1 MB. Split it, or keep a path to the text.")
    if name := misfit_field(entry.fields):
        shape = {int: "a whole number from 1 to 5", list: "a list of strings", str: "a string", dict: "an object"}
        raise Refusal(f"{name} must be {shape.get(ENTRY_FIELDS[name], 'true or false')}.")


def quote_line(line: str) -> str:
    """A line of text inside an entry. What an editor or git might alter becomes a character reference."""
    line = line.replace("&#", "&#38;#")
    if not line.isprintable():
        line = line.translate({code: f"&#{code};" for code in CONTROLS if code != 9})
    if line[-1:].isspace():
        line = f"{line[:-1]}&#{ord(line[-1])};"
    return f"> {line}" if line else ">"


def unquote(text: str) -> str:
    if "&#" not in text:
        return text
    return re.sub(r"&#([0-9]{1,4}|12288);", lambda match: chr(int(match[1])), text)


def format_entry(entry: Entry, part: str = "") -> str:
    """An entry as Markdown. Its text is quoted line by line, so no text can pass for the lines around it."""
    fields, labels = "", ""
    if entry.fields:
        fields = " " + to_json(entry.fields).replace(">", "\\u003e")
        shown = [entry.fields.get("actor", ""), *("#" + tag for tag in entry.fields.get("tags", ()))]
        labels = "".join(" · " + one_line(label).replace("<", "&lt;") for label in shown if label)
    body = "\n".join(map(quote_line, entry.text.split("\n")))
    return (
        f"\n{OPENER}{entry.id} {entry.time} {entry.type}{fields} -->\n"
        f"### {entry.time[:5]} {entry.type} `{entry.id}`{labels}\n{body}\n{CLOSER}{entry.id}{part} -->\n"
    )


def format_together(entries: Sequence[Entry]) -> str:
    """Entries that count only if all of them are there."""
    count = len(entries)
    return "".join(format_entry(entry, f" {at}/{count}" * (count > 1)) for at, entry in enumerate(entries, 1))


def parse_opener(day: str, line: str) -> Entry | None:
    try:
        id, clock, kind, *rest = line[len(OPENER) : -4].split(" ", 3)
        fields = json.loads(rest[0]) if rest else {}
        entry = Entry(kind, "", fields, day, clock, id)
        sound = line.endswith(" -->") and kind in ENTRY_TYPES and not misfit_field(fields) and clock[-6] in "+-"
        return entry if sound and entry.instant is not None else None
    except (ValueError, AttributeError, IndexError, RecursionError):
        return None


class DayFile:
    """The entries of one file of the journal, where each lies, and the damage that was stepped over."""

    def __init__(self, day: str, content: str) -> None:
        self.day = day
        self.entries: list[Entry] = []
        self.spans: dict[str, list[tuple[int, int]]] = {}  # the first and last line of each copy of an entry
        self.problems: list[tuple[int, str]] = []
        self.start = 0  # the line at which the open entry began, or 0 between entries
        self.draft: Entry | None = None  # the open entry, unless it is damaged
        self.body: list[str] = []
        self.update: list[Entry] = []  # the entries so far of an update of several
        self.typed: list[tuple[int, str]] = []
        for number, line in enumerate(content.split("\n"), 1):
            self.read_line(number, line.rstrip(" \t\r"))
        self.begin(0, None)
        self.drop_update()

    def read_line(self, number: int, line: str) -> None:
        if not line:
            if self.typed:
                self.typed.append((number, line))
        elif "\0" in line:
            self.start, self.draft = self.start or number, None
        elif self.start and line[:2] in ("> ", ">"):
            self.body.append(line[2:])
        elif line.startswith(OPENER):
            self.begin(number, parse_opener(self.day, line))
        elif self.start and not self.body and line.startswith("###"):
            return
        elif line.startswith(CLOSER):
            self.close(number, line[len(CLOSER) :].split())
        elif OPENER.startswith(line) or CLOSER.startswith(line) or (self.start and "###".startswith(line)):
            self.start, self.draft = self.start or number, None
        elif line.startswith(CONFLICT_MARKERS) or (line == "=======" and self.problems):
            self.problems.append((number, "a merge conflict marker. Delete the line"))
        else:
            self.typed.append((number, line))

    def begin(self, number: int, draft: Entry | None) -> None:
        if self.start:
            self.problems.append((self.start, "a torn or damaged entry was skipped. Add it again, then delete it here"))
        if self.typed:
            self.keep_typed()
        self.start, self.draft, self.body = number, draft, []

    def close(self, number: int, words: list[str]) -> None:
        entry = self.draft
        if not entry or words[:1] != [entry.id] or words[-1] != "-->":
            self.start = self.start or number
            self.begin(0, None)
            return
        entry.text = unquote("\n".join(self.body))
        self.spans.setdefault(entry.id, []).append((self.start, number))
        self.start, self.draft = 0, None
        part, _, count = (words[1] if len(words) > 2 else "1/1").partition("/")
        if part == "1":
            self.drop_update()
        self.update.append(entry)
        if part == count == str(len(self.update)):
            self.entries += self.update
            self.update = []
        elif part == count:
            self.drop_update()

    def drop_update(self) -> None:
        if self.update:
            problem = "an update is incomplete, so none of it counts. Send it again, then delete it here"
            self.problems.append((self.spans[self.update[0].id][-1][0], problem))
            self.update = []

    def keep_typed(self) -> None:
        """What a person typed between entries is a note of that day."""
        lines = [pair for pair in self.typed if pair[1].lstrip("# ") != self.day]
        text, self.typed = "\n".join(line for _, line in lines).strip(), []
        if "\ufffd" in text:
            self.problems.append((lines[0][0], "text that is not UTF-8. Save the file as UTF-8"))
        if text:
            clock = self.entries[-1].time if self.entries else "00:00:00.000000+00:00"
            note = Entry("note", mask(text, []), {}, self.day, clock, fingerprint(self.day, text))
            self.entries.append(note)
            self.spans.setdefault(note.id, []).extend((number, number) for number, line in lines if line)


# ======================================================================================================================
# Files: reading, replacing, locking and appending
# ======================================================================================================================


def read_text(path: str, errors: str = "replace") -> str:
    with open(path, "rb") as file:
        return file.read().decode("utf-8", errors).removeprefix("\ufeff")


def read_optional(path: str) -> str:
    try:
        return read_text(path).strip()
    except (FileNotFoundError, NotADirectoryError):
        return ""


def read_object(path: str) -> Data:
    """The JSON object in a file of settings. A missing or empty file holds none."""
    try:
        value = json.loads(read_text(path, "strict").strip() or "{}")
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON in UTF-8 ({error}). Correct it, then try again.") from None
    if not isinstance(value, dict):
        raise Refusal(f"{path} must hold a JSON object. Correct it, then try again.")
    return value


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass


def sync_path(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def replace_file(path: str, content: str, mode: int = 0o666, sync: bool = True) -> None:
    """Put a whole file in place, so that a reader sees the old one or the new. An old one lends its permissions."""
    path = os.path.realpath(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    scratch = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if os.path.exists(path):
                os.fchmod(file.fileno(), os.stat(path).st_mode & 0o777)
            file.write(content.encode("utf-8", "surrogateescape"))
            file.flush()
            if sync:
                os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        remove_file(scratch)


def append_file(path: str, content: str) -> list[str]:
    """Add to a file, and return the paths to sync. A write that fails is taken back. The caller holds the lock."""
    folder = os.path.dirname(path)
    unsynced = [path]
    if not os.path.isdir(folder):
        os.makedirs(folder)
        unsynced += [os.path.dirname(folder), os.path.dirname(os.path.dirname(folder))]
    handle = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    length = os.fstat(handle).st_size
    try:
        mid_line = length and os.pread(handle, 1, length - 1) != b"\n"
        rest = memoryview(("\n" + content if mid_line else content).encode())
        while rest:
            rest = rest[os.write(handle, rest) :]
    except OSError as error:
        os.ftruncate(handle, length)
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(handle)
    return unsynced if length else [*unsynced, folder]


class Lock:
    """An exclusive lock on a file, which its holder may take again and which dies with its process."""

    def __init__(self, path: str, patience: float) -> None:
        self.path, self.patience, self.depth, self.handle = path, patience, 0, -1

    def __enter__(self) -> None:
        import fcntl

        if not self.depth:
            self.handle = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            deadline = time.monotonic() + self.patience
            while True:
                try:
                    fcntl.flock(self.handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        os.close(self.handle)
                        raise Refusal(f"Another process holds {self.path}. Try again when it has finished.") from None
                    time.sleep(0.001)
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            os.close(self.handle)


# ======================================================================================================================
# Projects: which git repository or folder a command runs in, and the name that its private store goes by
# ======================================================================================================================


def run_git(folder: str, *arguments: str, seconds: float = 10) -> str:
    """What git prints, or nothing if it is missing, slow or fails."""
    import subprocess

    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", "-C", folder, *arguments]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout.decode("utf-8", "replace")


def parents(folder: str) -> Iterator[str]:
    while True:
        yield folder
        folder, name = os.path.split(folder)
        if not name:
            return


def git_folder(top: str) -> str:
    """The git directory of a work tree, or nothing if `top` is not the top of one."""
    path = os.path.join(top, ".git")
    if os.path.isfile(path):
        path = os.path.join(top, read_optional(path).removeprefix("gitdir: "))
    return os.path.realpath(path) if os.path.isfile(os.path.join(path, "HEAD")) else ""


class Project:
    """A work tree or a plain folder.

    A pointer in the common git directory names the store, and so follows a rename. A record under the data folder,
    keyed by path and root commit, finds the store again for a fresh clone, which has no pointer.
    """

    def __init__(self, top: str, data_home: str) -> None:
        self.top, self.data_home, self.git = top, data_home, git_folder(top)
        self.common = self.git and os.path.normpath(os.path.join(self.git, read_optional(self.git + "/commondir")))
        self.home = self.common.removesuffix("/.git") or top  # the same for every worktree
        self.key = checksum(self.home) + checksum(self.home[::-1])
        self.records = os.path.join(data_home, "projects")

    def root_commit(self) -> str:
        if not (list_folder(self.common + "/refs/heads") or os.path.exists(self.common + "/packed-refs")):
            return "none"
        return run_git(self.top, "rev-list", "--max-parents=0", "--first-parent", "HEAD", "--")[:16] or "none"

    def known_name(self) -> str:
        """The name under which this project was claimed, or nothing."""
        pointer = read_optional(self.common + "/vardemem").split() if self.git else []
        if len(pointer) == 3 and "/" not in pointer[0] and os.path.isdir(os.path.join(self.data_home, pointer[0])):
            name, key, root = pointer
            if key != self.key or (root == "none" and self.root_commit() != root):
                self.claim(name)
            return name
        name = read_optional(f"{self.records}/{self.key}-folder")
        if self.git:
            if not name and any(record.startswith(self.key) for record in list_folder(self.records)):
                name = read_optional(f"{self.records}/{self.key}-{self.root_commit()}")
            if name:
                self.claim(name)
        return name

    def free_name(self) -> str:
        label = "".join(char if char.isascii() and char.isalnum() else "-" for char in os.path.basename(self.home))
        name, count = f"{label[:40].strip('-') or 'project'}-{self.key[:8]}", 1
        while os.path.exists(os.path.join(self.data_home, name + f"-{count}" * (count > 1), "config.json")):
            count += 1
        return name + f"-{count}" * (count > 1)

    def claim(self, name: str) -> None:
        """Leave the pointer and the record. Either is enough to find the store, so a read-only place is no error."""
        root = self.root_commit() if self.git else "folder"
        pointed = bool(self.git) and os.access(self.common, os.W_OK)
        if pointed:
            replace_file(self.common + "/vardemem", f"{name} {self.key} {root}\n")
        if os.access(self.data_home, os.W_OK):
            if not (pointed and root == "none"):  # any new repository would match a record that has no root commit
                replace_file(f"{self.records}/{self.key}-{root}", name + "\n")
            if self.git:
                remove_file(f"{self.records}/{self.key}-folder")


def find_project(folder: str, data_home: str) -> Project | None:
    """The git work tree around a folder or, outside git, the nearest folder in which `init` was run."""
    folders = list(parents(os.path.realpath(folder)))
    for top in folders:
        if git_folder(top):
            return Project(top, data_home)
    return next((project for top in folders if (project := Project(top, data_home)).known_name()), None)


def git_identity(config_files: Iterable[str], folder: str) -> str:
    """The user's name in git. Starting git costs more than a page does, so it is asked only if a file has includes."""
    name = ""
    for content in map(read_optional, config_files):
        if "[include" in content.lower() or "\\" in content:
            return run_git(folder, "config", "user.name").strip()
        section = ""
        for line in map(str.strip, content.split("\n")):
            key, _, value = line.partition("=")
            if line.startswith("["):
                section = line.lower().partition("]")[0]
            elif section == "[user" and key.strip().lower() == "name":
                name = value.split("#")[0].split(";")[0].strip().strip('"')
    return name


# ======================================================================================================================
# Stores: finding one, making one, and its settings
# ======================================================================================================================

SETTINGS: dict[str, tuple[Any, Any, str]] = {  # the default, the values allowed, and what it sets
    "page_lines": (120, range(30, 1001), "lines on the page; its bytes and the spine scale with it"),
    "episode_days": (30, range(1, 36501), "days for which recall finds an episode"),
    "remind": ("attended", ("attended", "always", "never"), "in which sessions the Stop hook asks for an entry"),
    "remind_minutes": (30, range(1, 10001), "least time between two such reminders"),
    "automatic_entry": ("on", ("on", "off"), "whether unrecorded work gets an entry when its session ends"),
}


def parse_setting(name: str, value: object) -> Any:
    allowed, text = SETTINGS[name][1], str(value).strip().lower()
    if not isinstance(allowed, range):
        return choose({"true": "on", "false": "off"}.get(text, text), allowed, f"value of {name}")
    if not (text.isdecimal() and len(text) < 9 and int(text) in allowed):
        raise Refusal(f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}.")
    return int(text)


class Store:
    """A folder that holds a memory, or will hold one after the first write."""

    def __init__(self, root: str, why: str, project: Project | None = None) -> None:
        self.root, self.why, self.project = root, why, project
        self.config_path = os.path.join(root, "config.json")
        self.config = read_object(self.config_path)
        self.exists = "format" in self.config or os.path.isdir(os.path.join(root, "journal"))
        self.shared = self.config.get("shared") is True
        self.preferences = os.path.join(root, "preferences")  # moved out of the store when it is shared
        self.untrusted = ""  # a shared store beside this one that was not loaded
        found = self.config.get("format", FORMAT)
        if found != FORMAT:
            raise Refusal(f"{root} has store format {found}, and this vardemem reads format {FORMAT}. Upgrade vardemem.")
        try:
            given = {key.lower(): value for key, value in self.config.items()}
            self.settings = {name: parse_setting(name, given.get(name, row[0])) for name, row in SETTINGS.items()}
        except Refusal as error:
            raise Refusal(f"{self.config_path}: {error}") from None

    def local(self, *names: str) -> str:
        """A path under local/, which is made on demand and keeps itself out of git."""
        folder = os.path.join(self.root, "local")
        if not os.path.exists(folder + "/.gitignore"):
            make_private_folder(self.root)
            make_private_folder(folder)
            replace_file(folder + "/.gitignore", "*\n", sync=False)
        return os.path.join(folder, *names)

    def file_suffix(self) -> str:
        """The ending of the files to append to. In a shared store each clone and branch has its own."""
        if not self.shared:
            return ".md"
        path = self.local("writer")
        if not read_optional(path):
            replace_file(path, os.urandom(8).hex(), sync=False)
        git = next(filter(None, map(git_folder, parents(self.root))), "")
        return f".{checksum(read_optional(path) + self.root + (git and read_optional(git + '/HEAD')))}.md"


def make_private_folder(path: str) -> None:
    if not os.path.isdir(path):
        make_private_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def make_store(root: str, shared: bool = False) -> None:
    make_private_folder(root)
    store = Store(root, "")
    if store.config and not store.exists:
        raise Refusal(f"{root} holds another program's config.json. Name an empty folder.")
    if "format" not in store.config or (shared and not store.shared):
        replace_file(store.config_path, to_json({**store.config, "format": FORMAT, **present(shared=shared)}, 2) + "\n")
        sync_path(root)


def find_store(named: str, folder: str, data_home: str) -> Store:
    """The store for a command that runs in `folder`, unless the user has named one. Makes none."""
    if named:
        store = Store(named, "it was named by --dir or VARDEMEM_DIR")
        if not store.exists:
            raise Refusal(f"{named} holds no store. Check the path, or run: vardemem init --dir {shell_word(named)}")
        if store.shared:
            owner = find_project(named, data_home)
            name = (owner and owner.known_name()) or "named-" + checksum(named)
            store.preferences = os.path.join(data_home, name, "preferences")
        return store
    project = find_project(folder, data_home)
    if not project:
        return Store(os.path.join(data_home, "personal"), "this folder is in no project, so the personal store applies")
    name, shared = project.known_name(), os.path.join(project.top, ".vardemem")
    if name and os.path.isdir(shared) and os.path.exists(os.path.join(data_home, "trusted", name)):
        store = Store(shared, f"it is the shared store of {project.top}, and you have trusted it", project)
        store.shared, store.preferences = True, os.path.join(data_home, name, "preferences")
        return store
    store = Store(os.path.join(data_home, name or project.free_name()), f"it is private to {project.home}", project)
    store.untrusted = shared if os.path.isdir(shared) else ""
    return store


def make_project_store(project: Project) -> str:
    """Give a project its private store, once, however many processes ask at the same moment. Returns its name."""
    make_private_folder(project.data_home)
    with Lock(os.path.join(project.data_home, "lock"), 30):
        name = project.known_name() or project.free_name()
        make_store(os.path.join(project.data_home, name))
        project.claim(name)
    return name


