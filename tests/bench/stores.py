"""Made-up diaries of several shapes for the benchmarks. Words follow Zipf's law, as those of real text do."""

import datetime
import itertools
import json
import random

COMMON = (
    "test build deploy server client cache query index release review error request database config migration "
    "timeout token session worker queue schema handler branch retry latency memory parser upload search billing"
).split()
GLUE = "the a to of in and for with on after was is".split()
VERBS = "Fixed Added Moved Checked Reworked Measured Removed Traced".split()
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aiou"]
WORDS = COMMON + ["".join(parts) + "x" for parts in itertools.islice(itertools.product(SYLLABLES, repeat=3), 40_000)]
WEIGHTS = list(itertools.accumulate(1 / (rank + 8) for rank in range(len(WORDS))))
QUERIES = {
    "a rare word": WORDS[9000],
    "common words": "test build deploy",
    "a question": f"why did the billing worker hit a timeout after the {WORDS[700]} migration?",
    "60 words": " ".join(random.Random(3).choices(WORDS, cum_weights=WEIGHTS, k=60)),
}
SHAPES = {  # days, entries, sentences in an entry, tasks, rules, shared
    "week": (7, 30, 1, 5, 3, False),
    "10k": (1095, 10_000, 1, 50, 10, False),
    "100k": (3650, 100_000, 1, 5000, 10, False),
    "1m": (3650, 1_000_000, 1, 50, 10, False),
    "long-days": (70, 70, 220, 5, 3, False),
    "shared": (1095, 10_000, 1, 0, 10, True),
    "1000-rules": (1095, 10_000, 1, 50, 1000, False),
}


def sentence(generator):
    words = generator.choices(WORDS, cum_weights=WEIGHTS, k=generator.randint(6, 16))
    glued = (f"{generator.choice(GLUE)} {word}" if generator.random() < 0.5 else word for word in words)
    return f"{generator.choice(VERBS)} {' '.join(glued)}."


def write_diary(path, days, entries, sentences, tasks, seed=1):
    """JSON Lines for `import`. One entry in five has a tag and an actor, one in fifty is a decision, and four tasks
    in five are done."""
    generator, first = random.Random(seed), datetime.date.today() - datetime.timedelta(days)
    with open(path, "w") as file:
        for at in range(entries):
            day = (first + datetime.timedelta(at * days // entries)).isoformat()
            text = "\n".join(sentence(generator) for _ in range(sentences))
            labels = {"type": "decision"} if at % 50 == 7 else {}
            labels = {"tags": [generator.choice(COMMON)], "actor": "codex"} if at % 5 == 0 else labels
            print(json.dumps({"date": day, "text": text, **labels}), file=file)
        for number in range(1, tasks + 1):
            day, title = (
                (first + datetime.timedelta((number - 1) * days // tasks)).isoformat(),
                sentence(generator)[:60],
            )
            data = {"number": number, "set": {"title": title, "status": "done" if number % 5 else "todo"}}
            print(json.dumps({"date": day, "type": "task", "text": f"Added: {title}", "data": data}), file=file)
