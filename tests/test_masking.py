"""Secrets are masked wherever they are written, and ordinary text is stored as typed."""

import json
import random
import re
import string
import uuid

import pytest
from clients import Http, Mcp
from masking_texts import KEEP, MASK
from stand_in import Session
from support import block, days_ago

import vardemem

ALNUM = string.ascii_letters + string.digits
ALPHABETS = {
    "alnum": ALNUM,
    "hex": "0123456789abcdef",
    "b64": ALNUM + "+/",
    "url": ALNUM + "-_",
    "password": ALNUM,
    "symbols": ALNUM + "!@#$%^&*",
}
PLACEHOLDER = re.compile(rf"<({'|'.join(ALPHABETS)}|uuid) (\d+)>")
TOKEN = "ghp_" + "a1B2" * 9
BEGIN, END = "-----BEGIN RSA PRIVATE KEY-----", "-----END RSA PRIVATE KEY-----"
KEY_LINES = ["MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7", "x9Qw3Er7Ty1Ui5Op2As8Df4Gh6Jk0LzXcVb/Nm+Q", "Zq8="]

# Each secret is caught by one row of SECRET_PLACES or NAMED_PLACES, and by no other.
ONE_FOR_EACH_PLACE = [
    (BEGIN + "\n{}\n" + END, KEY_LINES[0]),
    ("It is {}", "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"),
    ("It is {}", "acme_Zx9Qw3Er7Ty1Ui5Op2As8Df4Gh6Jk0Lz"),
    ("It is {}", "AKIAQ7Z3M8X2K9W4R6T1"),
    ("It is {}", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiI0MiJ9.q7Vd2LxP0mRk9TzY"),
    ("https://hooks.slack.com/services/{}", "T04QX7ZL2/B06MN3KD8/Zx9Qw3Er7Ty1Ui5Op2As8Df4"),
    ("postgres://app:{}@db.internal/x", "hunter2"),
    ("https://{}@example.com/a.git", "Zx9Qw3Er7Ty1Ui5Op2As8Df4"),
    ("curl -u admin:{} example.com", "hunter2"),
    ("mysql -u root -p{} app", "hunter2"),
    ("CREATE USER app IDENTIFIED BY '{}'", "hunter2"),
    ("The password is {}", "hunter2"),
    ("keytool -storepass {}", "hunter2"),
    ("Log in with password {}", "Summertime2024"),
    ("DB_PASSWORD={}", "correcthorse"),
    ('password = "{}"', "correcthorse"),
    ('passphrase = "{}"', "correct horse battery staple"),
    ("DD_API_KEY={}", "0f3a9c41d7e2b8560f3a9c41d7e2b856"),
    ("tool --api-key {}", "0f3a9c41d7e2b8560f3a9c41d7e2b856"),
    ("The key for our staging box, {}", "Zx9Qw3Er7Ty1Ui5Op2As8Df4"),
    ("Private-Lines: 1\n{}\n", "AAAAIGx8Yq3kT0vZp7RwN2mC9dLs4HfJ6uEb1aXo5iKy"),
    ("smbclient //files/share -U backup%{}", "sunflower"),
    ("echo {} | sudo -S reboot", "sunflower"),
]
VENDOR_PREFIXES = [
    *("sk-", "sk_", "rk_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "glpat-", "glrt-", "xoxb-", "xoxp-", "xapp-"),
    *("whsec_", "shpat_", "shpss_", "dop_v1_", "doo_v1_", "npm_", "hf_", "github_pat_", "lin_api_"),
    *("AIza", "GOCSPX-", "dapi", "123456789:AA"),
]


def random_value(chance, kind, length):
    if kind == "uuid":
        return str(uuid.UUID(int=chance.getrandbits(128), version=4))
    while True:
        value = "".join(chance.choices(ALPHABETS[kind], k=length))
        is_mixed = all(re.search(sort, value) for sort in ("[a-z]", "[A-Z]", "[0-9]"))
        if is_mixed or kind not in ("password", "symbols"):
            return value


def examples(shape, count):
    """Pairs of a text of this shape and the secret in it. They are the same on every run."""
    chance = random.Random(shape)
    placeholder = PLACEHOLDER.search(shape)
    for _ in range(count):
        secret = random_value(chance, placeholder[1], int(placeholder[2]))
        yield shape.replace(placeholder[0], secret), secret


def shows(text, secret):
    """Whether any six characters in a row of the secret are in the text."""
    return any(secret[start : start + 6] in text for start in range(len(secret) - 5))


def masked_plainly(text):
    return re.sub(r"\[masked [\w ]+]", "[masked]", vardemem.mask(text))


def files_showing(world, secret):
    files = [path for path in world.home.rglob("*") if path.is_file() and "vardemem" in str(path.parent)]
    assert files
    return [path for path in files if secret.encode() in path.read_bytes()]


def test_ordinary_text_is_left_alone():
    assert [vardemem.mask(text) for text in KEEP] == KEEP


@pytest.mark.parametrize(
    "text",
    [
        "Build app-1.4.2-SNAPSHOT-20270102T101500Z-g9f3ab21.tar.gz",
        "Renamed to com.acme.HTTPClientV2FactoryImplXMLTest",
        "The key is OrderV2CreatedAt",
        "Ran sqlfluff lint -p project1",
    ],
)
def test_a_name_with_capitals_or_digits_is_left_alone(text):
    assert vardemem.mask(text) == text


def test_ordinary_text_is_stored_as_typed(world):
    for text in KEEP[::12]:
        assert world.texts(world.add(text)) == [text]


def test_ordinary_text_is_imported_as_typed(world):
    world.load({"date": days_ago(1), "text": text} for text in KEEP)
    assert world.texts() == KEEP


@pytest.mark.parametrize("shape", MASK)
def test_a_secret_is_masked_whatever_its_value(shape):
    assert [text for text, secret in examples(shape, 200) if shows(vardemem.mask(text), secret)] == []


@pytest.mark.parametrize(
    "shape",
    [
        "API_KEY =\n  '<alnum 32>'",
        "user: bob, pass: <password 12>",
        "Set-Cookie: sid=<hex 32>; Path=/",
        "Mailgun gave key-<hex 32>",
        "ldapsearch -D cn=admin -w <password 14>",
        "?X-Amz-Signature=<hex 64>",
    ],
)
def test_a_secret_in_a_less_usual_place_is_masked(shape):
    assert [text for text, secret in examples(shape, 20) if shows(vardemem.mask(text), secret)] == []


def test_add_stores_no_secret(world):
    for shape in MASK[::8]:
        ((text, secret),) = examples(shape, 1)
        (stored,) = world.texts(world.add(text))
        assert not shows(stored, secret)


def test_masking_twice_changes_nothing():
    masked = [vardemem.mask(text) for shape in MASK for text, _ in examples(shape, 3)]
    masked += [vardemem.mask(form.format(secret)) for form, secret in ONE_FOR_EACH_PLACE]
    assert [vardemem.mask(text) for text in masked] == masked


def test_a_secret_is_masked_inside_a_json_string():
    pairs = [(json.dumps({"text": "So:\n" + text}), secret) for shape in MASK for text, secret in examples(shape, 1)]
    assert [text for text, secret in pairs if shows(vardemem.mask(text), secret)] == []


@pytest.mark.parametrize("form, secret", ONE_FOR_EACH_PLACE)
def test_each_place_for_a_secret_is_masked(form, secret):
    assert not shows(vardemem.mask(form.format(secret)), secret)
    assert not shows(vardemem.mask(json.dumps(form.format(secret))), secret)


def test_one_secret_hides_no_other():
    """Also where both have the same value."""
    for first, one in ONE_FOR_EACH_PLACE:
        for second, other in ONE_FOR_EACH_PLACE:
            masked = vardemem.mask(f"{first.format(one)}\n\nThen, much later:\n{second.format(other)}")
            assert not shows(masked, one), masked
            assert not shows(masked, other), masked


@pytest.mark.parametrize("value", [TOKEN + "/Ab3=", "x7!" + TOKEN, "x7Q=" + TOKEN, "monkey=" + TOKEN])
def test_a_secret_that_holds_a_token_is_masked_whole(value):
    assert masked_plainly(f"secret: {value}") == "secret: [masked]"


@pytest.mark.parametrize("start", ["AAAAC3", "age1", "pk_", "$2b$12$", "$argon2id$", "~/", "/run/", "s3://", "xxxxx"])
def test_a_public_key_a_hashed_password_a_path_or_a_placeholder_is_left_alone(start):
    text = f"API_KEY={start}Zx9Qw3Er7Ty1Ui5Op2As8Df4"
    assert vardemem.mask(text) == text


@pytest.mark.parametrize(
    "start",
    [
        *("passwd=", "passphrase=", "pw=", "pwd=", "pass = ", "use pass:", "db_pass is ", "db-pass is ", "credential="),
        *("bearer=", "auth=", "sig=", "signature=", "sid=", "sessionid=", "secret=", "token=", "api_key="),
    ],
)
def test_each_name_of_a_secret_is_known_with_no_other_beside_it(start):
    assert masked_plainly(start + "0f3a9c41d7e2b8560f3a9c41d7e2b856") == start + "[masked]"


@pytest.mark.parametrize(
    "table, row",
    [(table, row) for table in ("SECRET_PLACES", "NAMED_PLACES") for row in range(len(getattr(vardemem, table)))],
)
def test_without_any_one_place_some_example_leaks(monkeypatch, table, row):
    places = getattr(vardemem, table)
    monkeypatch.setattr(vardemem, table, places[:row] + places[row + 1 :])
    assert any(shows(vardemem.mask(form.format(secret)), secret) for form, secret in ONE_FOR_EACH_PLACE)


@pytest.mark.parametrize(
    "shape",
    [
        "API_KEY=0f3a9c41d7e2b8560f3a9c41d7e2b856;X-API-Key: <hex 32>",
        "SLACK_TOKEN=xoxb-your-token-here;x-auth-token: <uuid 0>",
        'KEY = "myapp.auth.accessToken", SECRET_KEY_BASE=<hex 256>',
        'token = default, source.setPassword("<password 16>");',
        '<input autocomplete="current-password"> requirepass <password 12>',
    ],
)
def test_a_name_that_stands_where_a_value_could_still_has_its_secret_masked(shape):
    assert [text for text, secret in examples(shape, 20) if shows(vardemem.mask(text), secret)] == []


def test_a_long_value_full_of_names_is_not_read_again_for_each():
    text = "token=" * 5000
    names = vardemem.secret_names(text, text)
    assert len(names) == 5000
    read = sum(end - start for start, end in vardemem.values_after(names, vardemem.GIVEN_VALUE, text))
    assert len(text) < read < 10 * len(text)


@pytest.mark.parametrize("option", ["--password", "--passwd", "--passphrase", "--pw", "-dbpassword", "-keypass"])
def test_after_an_option_for_a_password_a_short_one_is_masked(option):
    assert vardemem.mask(f"tool {option} hunter2 x") == f"tool {option} [masked password] x"


@pytest.mark.parametrize(
    "form",
    [
        "The key: {}",
        "cache_key={}",
        "cacheKey={}",
        "page token: {}",
        "Cookie: {}",
        "the token {}",
        "token_id={}",
        "--token-file {}",
        "--cache-key {}",
    ],
)
def test_a_hash_after_a_name_that_is_not_surely_a_secrets_is_left_alone(form):
    text = form.format("0f3a9c41d7e2b8560f3a9c41d7e2b856")
    assert vardemem.mask(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "cache key: Zx9Qw3Er7Ty1Ui5Op2As8Df4",
        "Copied cookies.py /tmp/tmpz2nikr4y/Xq9Zk",
        "PASSWORD_HINT=hunter2",
        "The password hunter2 is the example",
        "The password summertime2024 is the example",
        "The password Summer2024 is the example",
        "The token Summertime2024 is the example",
        'token = "correcthorse"',
        "db_password=correcthorse",
    ],
)
def test_a_value_that_is_not_random_enough_for_its_name_or_whose_name_is_public_is_left_alone(text):
    assert vardemem.mask(text) == text


@pytest.mark.parametrize(
    "form, secret, kind",
    [
        ("ALTER ROLE app PASSWORD '{}'", "hunter2", "password"),
        ("host_auth={}", "0f3a9c41d7e2b8560f3a9c41d7e2b856", "secret"),
        ("Used the API key {} once", "0f3a9c41d7e2b8560f3a9c41d7e2b856", "secret"),
        ("Used the password {} once", "0f3a9c41d7e2b8560f3a9c41d7e2b856", "secret"),
        ("İİİİİİ password={} on", "hunter2", "password"),
        ("DB_PASSWORD={}", "Zx9Qw3Er7Ty1Ui5Op2As8Df4", "password"),
        *((name + "={}", "correcthorse", "password") for name in ("PASSWD", "DB_PASS", "SECRET_KEY")),
        *((name + ": '{}'", "correcthorse", "password") for name in ("passwd", "app_secret", "secret_key")),
    ],
)
def test_each_kind_of_name_has_its_secret_masked_as_what_it_is(form, secret, kind):
    assert vardemem.mask(form.format(secret)) == form.format(f"[masked {kind}]")


@pytest.mark.parametrize("prefix", VENDOR_PREFIXES)
def test_a_vendors_prefix_marks_a_token_too_short_to_be_known_otherwise(prefix):
    for text, _ in examples(f"It is {prefix}<password 24> now", 20):
        assert vardemem.mask(text) == "It is [masked token] now"


def test_every_vendor_has_a_prefix_among_the_examples():
    grouped, _, others = vardemem.VENDOR_PREFIX.removeprefix("(?:").partition(")[-_]|")
    others = others.replace(r"(?=[\da-f]{32}\b)", "")
    patterns = [name + "[-_]" for name in re.split(r"\|(?![^(]*\))", grouped)] + others.split("|")
    assert [
        one for one in patterns if not any(re.fullmatch(one, prefix) for prefix in [*VENDOR_PREFIXES, "key-"])
    ] == []


@pytest.mark.parametrize("secret", ["0f3a9c41d7e2b8560f3a9c41d7e2b856", "3f2b8c1e-9d4a-4c7b-8e21-5a6f0d9c3b7e"])
def test_a_bearer_token_is_masked_though_it_could_be_a_hash_or_an_id(secret):
    assert vardemem.mask(f"Authorization: Bearer {secret}") == "Authorization: Bearer [masked secret]"


@pytest.mark.parametrize("first", "/+=0")
def test_a_key_is_masked_whatever_it_starts_with(first):
    secret = first + "JalrXUtnFEMI/K7MDENG/bPxRfiCYz9Qw3Er7Ty"
    assert not shows(vardemem.mask(f"export AWS_SECRET_ACCESS_KEY={secret}"), secret)


@pytest.mark.parametrize(
    "text",
    [
        f"A key starts with {BEGIN} and our parser wants nothing before that, nor after {END}.",
        f"{BEGIN}\nThen come the lines that we must never log.\n{END}",
        f"{BEGIN}\n...\n{END}",
        f"{BEGIN}\ninternationalization notwithstanding\n{END}",
        f"It failed on the line {BEGIN}\nsrc/main/resources/certificates is where it looked.",
    ],
)
def test_prose_about_a_private_key_is_stored_as_typed(world, text):
    assert world.texts(world.add(text)) == [text]


KEY_FORMS = {
    "plain": "\n".join([BEGIN, *KEY_LINES, END]),
    "windows": "\r\n".join([BEGIN, *KEY_LINES, END]),
    "one line": " ".join([BEGIN, *KEY_LINES, END]),
    "no breaks": "".join([BEGIN, *KEY_LINES, END]),
    "escaped": "\\n".join([BEGIN, *KEY_LINES, END]),
    "escaped twice": "\\\\n".join([BEGIN, *KEY_LINES, END]),
    "indented": "\n    ".join(["key: |", BEGIN, *KEY_LINES, END]),
    "quoted": "\n> ".join(["", BEGIN, *KEY_LINES, END]),
    "added in a diff": "\n+".join(["", BEGIN, *KEY_LINES, END]),
    "removed in a diff": "\n-".join(["", BEGIN, *KEY_LINES, END]),
    "commented out": "\n# ".join(["", BEGIN, *KEY_LINES, END]),
    "joined in code": '\\n" +\n  "'.join([BEGIN, *KEY_LINES, END]),
    "encrypted": "\n".join([BEGIN, "Proc-Type: 4,ENCRYPTED", "DEK-Info: AES-128-CBC,0F3A", "", *KEY_LINES, END]),
    "with a version": "\n".join(["-----BEGIN PGP PRIVATE KEY BLOCK-----", "Version: GnuPG v2", "", *KEY_LINES]),
    "cut short": "\n".join([BEGIN, *KEY_LINES[:2]]),
}


@pytest.mark.parametrize("form", KEY_FORMS)
def test_a_private_key_is_masked_and_the_prose_around_it_stays(form):
    masked = vardemem.mask(f"Found this: {KEY_FORMS[form]}\nRotate it today.")
    assert not shows(masked, KEY_LINES[0] + KEY_LINES[1])
    assert masked.startswith("Found this: ")
    assert masked.endswith("\nRotate it today.")


@pytest.mark.parametrize("before", ["\\n", "\\r\\n", "\\t", '\\"', "\\u0020", "\\u201c"])
def test_a_refused_reply_is_saved_without_a_token_that_follows_an_escape(world, before):
    world.add("Begun")
    reply = '```vem_update v1\n{"context": "Pushed with' + before + TOKEN + '", "tasks": [{"id": "TASK-9"}]}\n```'
    assert "saved in" in world.cli("finalize", input=reply, status=1).stderr
    assert files_showing(world, TOKEN) == []


BROKEN = [
    '{"context": "The password is Xk29fjqLm3Zp" "current_state": "x"}',
    '{"context": "Set "password": "Xk29fjqLm3Zp" in it"}',
    '{"context": "x", "password": Xk29fjqLm3Zp}',
    '{"context": "The password for the staging database is Xk29fjqLm3Zp',
    '{"new_tasks": [{"title": "x", "priority": "password=Xk29fjqLm3Zp"}]}',
    '{"tasks": [{"id": "Log in to the staging database as admin with password Xk29fjqLm3Zp"}]}',
]


@pytest.mark.parametrize("body", BROKEN)
def test_the_error_for_a_broken_block_quotes_no_password(world, body):
    error = world.cli("finalize", input=f"```vem_update v1\n{body}\n```", status=1).stderr
    assert "Nothing was applied" in error
    assert not shows(error, "Xk29fjqLm3Zp")


def test_a_broken_block_that_a_hook_finds_puts_no_password_on_the_next_page(world):
    world.add("Begun")
    session = Session(world).start()
    session.say(f"```vem_update v1\n{BROKEN[0]}\n```")
    session.fire("SessionEnd")
    page = Session(world, "two").start().page
    assert "refused" in page
    assert not shows(page, "Xk29fjqLm3Zp")
    assert files_showing(world, "Xk29fjqLm3Zp") == []


@pytest.mark.parametrize("surface", ["mcp", "http"])
def test_a_server_masks_what_it_stores_and_what_it_answers(world, surface):
    with Mcp(world.start("mcp")) if surface == "mcp" else Http(world.start) as server:
        answers = [
            server.do("add", text=f"Pushed with {TOKEN}", tags=[TOKEN], entities=[TOKEN]),
            server.do("task add", title="Rotate", description=TOKEN, validation=[TOKEN]),
            server.do("decision add", title="Rotate", context=TOKEN),
            server.do("context set", current_state=TOKEN),
            server.do("message send", text="See the subject", subject=TOKEN),
            server.do("finalize", reply=block(new_cycles=[{"name": "Spring", "goal": TOKEN}])),
        ]
    assert TOKEN.lower() not in json.dumps(answers).lower()
    assert files_showing(world, TOKEN) == []


@pytest.mark.parametrize(
    "secret, text",
    [
        ("sk-ant-api03-" + "Ab1" * 12, "key is {}"),
        ("ghp_" + "a1B2" * 9, "pushed with {}."),
        ("AKIA" + "Q7" * 8, "({})"),
        ("hunter2", "postgres://app:{}@db.internal/x"),
        ("MIIEvQIBADANBgkqhkiG9w0BAQEFAASC", "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----"),
        ("c0rrect-horse", "DB_PASSWORD={}"),
    ],
)
def test_secrets_are_masked_in_every_write(world, secret, text):
    text = text.format(secret)
    writes = [
        ("add", {"text": text}),
        ("add", {"text": "x", "reason": text}),
        ("task add", {"title": text}),
        ("message send", {"text": text}),
    ]
    writes += [
        ("rule propose", {"text": text}),
        ("rule prefer", {"text": "Mine " + text}),
        ("roll", {"range": days_ago(0), "text": text}),
    ]
    writes += [("finalize", {"reply": json.dumps({"context": text, "zebra": {"deep": [text]}})})]
    for name, given in writes:
        assert any("Masked" in notice for notice in world.do(name, **given)["notices"]), name
    assert "Masked" in world.load([{"date": days_ago(1), "text": text}])["notices"][0]
    world.cli("finalize", input=text, status=1)
    world.found("x")
    assert [path for path in world.store.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "form, secret",
    [
        *(
            (form, "S3cr3tPw99")
            for form in ("Password: `{}`", "The password is {}.", "**Password:** {}", "- **API key**: {}")
        ),
        *(
            (form, "S3cr3tPw99")
            for form in ("DB_PASS={}", "Pwd={};", "curl -u admin:{} x", "mysql -u root -p{} db", "--password {}")
        ),
        *(
            (form, "correcthorse")
            for form in ("DB_PASSWORD={}", "POSTGRES_PASSWORD: {}", 'password: "{}"', "JWT_SECRET={}")
        ),
        *(("password={} and on", secret) for secret in ("Ab3(xyz)99Q", "Hunter22,x9Q", "Ab3;xyz99Qq")),
        *(
            (form, "Zx9Qw3Er7Ty1Ui5Op2As8Df4")
            for form in ("export STRIPE_KEY={}", "https://{}@example.com/a.git", "?api_key={}&page=2")
        ),
        ('{{"password": "{}"}}', "my pass phrase 9"),
        ("postgres://app:{}@db:5432/x", "p@ss/w0rd"),
        ("https://app:{}@example.com/x?to=me@example.org", "hunter2"),
    ],
)
def test_a_secret_is_masked_whole_and_nothing_beside_it(form, secret):
    found = {}
    masked = vardemem.mask(form.format(secret), found)
    (kind,) = found.values()
    assert masked == form.format(f"[masked {kind}]")


def test_what_only_looks_like_a_secret_is_left_alone(world):
    text = (
        "Commit 9fceb02d0ae598e95dc970b74767f19372d61af8, id 123e4567-e89b-12d3-a456-426614174000, "
        "task-management-dashboard-v2, "
        "http://localhost:8080/a@b, password = os.environ['DB'], token: $API_TOKEN, "
        "max_tokens=4096, the secret is out, "
        "Reset password: TASK-001, token: 2026-03-04T10:00:00Z, password: argon2id, "
        "SORT_KEY=created_at_2, PWD=/home/a1b2c3"
    )
    assert world.texts(world.add(text)) == [text]
