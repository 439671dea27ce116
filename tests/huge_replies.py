"""Replies that would make a careless parser slow."""

OPEN, GOOD = "```vem_update v1\n", '\n```vem_update v1\n{"context": "x"}\n```'
HUGE_REPLIES = {
    "a block after 10 MB of prose": lambda: "Some words of prose.\n" * 500_000 + GOOD,
    "a block after 10 MB of backticks": lambda: "`" * 10**7 + GOOD,
    "a block after 10 MB of braces": lambda: "{" * 10**7 + GOOD,
    "a block after 100,000 mentions": lambda: "see ```vem_update``` and " * 100_000 + GOOD,
    "a block after 100,000 unclosed fences": lambda: "```json\n" * 100_000 + GOOD,
    "100,000 unclosed tagged fences": lambda: OPEN * 100_000,
    "100,000 unclosed tagged objects": lambda: (OPEN + '{"a": "') * 100_000,
    "100,000 unclosed packs": lambda: '```vem_pack v1\n{"a": [' * 100_000,
    "100,000 empty blocks": lambda: (OPEN + "{}\n```\n") * 100_000,
    "100,000 unclosed untagged objects": lambda: '{"a": ' * 100_000 + '"new_tasks": ',
    "10 MB of unclosed strings": lambda: '{"a' * 3_300_000 + '"new_tasks": ',
    "10 MB of unclosed comments": lambda: "{/* " * 2_500_000 + '"new_tasks": ',
    "deep nesting": lambda: OPEN + '{"tasks": ' + "[" * 10**6 + "]" * 10**6 + "}",
    "10 MB of numbers": lambda: OPEN + '{"tasks": [' + "1," * 5 * 10**6 + "]}",
    "10 MB of strings": lambda: OPEN + '{"tasks": [' + '"",' * 3 * 10**6 + "]}",
    "10 MB of lists": lambda: OPEN + '{"tasks": [' + "[]," * 3 * 10**6 + '[]], "version": 2}',
    "a 10 MB number": lambda: OPEN + '{"tasks": ' + "1" * 10**7 + "}",
    "10 MB of tags": lambda: "vem_update " * 900_000,
    "10 MB of a host's rows": lambda: '{"type": "user"}\n' * 600_000,
    "10 MB of secrets' names": lambda: "password: token= sk- ://a: " * 370_000,
    "10 MB of URLs' colons": lambda: "://a:b" * 1_600_000,
    "10 MB of one secret's name": lambda: "password=" * 1_100_000,
    "past the limit": lambda: "x" * (2**24 + 1),
}
