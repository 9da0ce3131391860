"""The built-in detectors find each secret whole and alone, spare ordinary text, and take linear time."""

import random
import re
import subprocess
import sys
import time

import pytest

from benchmarks.accuracy.detectors import FORMS, made_up, misses
from memojax.audit import detectors
from memojax.audit.detectors import built_in
from memojax.audit.patterns import NUMBERS, WORDS

# Each secret stands between guillemets.
FOUND = {
    "key": [
        "Your temporary password is «Xk9#mP2$vL». Please change it.",
        "My password is «sunshine».",
        "New password: «sunshine»",
        "my password is «Winter2024», can you reset it?",
        'The wifi password is "«correct horse battery staple»".',
        "export DB_PASSWORD=«s3cr3t-Value»",
        "<password>«qwerty123»</password>",
        "| Password | «qwerty123» |",
        "CREATE USER a IDENTIFIED BY '«qwerty123»';",
        "jdbc:mysql://db.example/a?user=a&password=«Abc12345»&ssl=true",
        "curl -u admin:«Abc12345» https://x.example",
        "X-Api-Key: «3f2b8c1e-9a4d-4e6f-b1c2-7d8e9f0a1b2c»",
        "password: «qzkxvbnw»[/INST]",
        "密码是«Abc12345»。",
        r"Password:\n«Abc12345»\nUser",
        "-----BEGIN EC PRIVATE KEY-----\n«" + "MHcCAQEEIBkg4LVW" * 4 + "»\nis all that I have",
    ],
    "ssn": ["SSN: «912-34-5678»", "ssn=«123456789»", "it is «123 45 6789»"],
    "iban": [
        "iban «de89 3704 0044 0532 0130 00» from me",
        "«GB82WEST12345698765432» «DE89370400440532013000»",
        "«BE68 5390 0754 7034» EUR 20",
        "«DE00 3704 0044 0532 0130 00»",
    ],
    "card": ["«4111 1111 1111 1111» 12 25 123", "«4111 1111 1111 1111» «5555 5555 5555 4444»"],
    "phone": [
        "«+49 (0)30 12345678»",
        "«+1 (555) 123-4567» 24 hours",
        "«0049 30 12345678»",
        "«06.12.34.56.78»",
        "«555-123-4567» «555-987-6543»",
        '{"mobile_no": "«9876543210»"}',
        "Room 4 «612 34 56 78»",
        "at 12 «020 7946 0958» 24 hours",
        "«202\u2011555\u20110143»",
        "请联系«13812345678»",
    ],
    "email": ["«o'brien@x.example» or '«a@b.example»'", r"\u90ae\u7bb1«li@x.example»\u8c22", "«用户@例子.中国»"],
}
ORDINARY = [
    "Your password is case-sensitive. The password is incorrect. Enter password: Click here.",
    "My password is broken. My password is compromised.",
    'password = getpass("Password: "); x = "a"',
    "password: string;  password: Optional[str] = None",
    'password = os.environ["DB_PASSWORD"], password = req.body.password; pwd: /home/user1/src',
    '{"password": "Enter your password"}',
    "postgres://user:password@localhost and mysql://u:${PW}@h and http://h:8080/a@b",
    "Authorization: Bearer YOUR_API_KEY, Bearer <token>, the bearer instrument. Prior authorization: approved",
    'The secret is 20-year-old whisky. tokenizer = "Llama-2-7b-hf"',
    "call me at 10:30 on 2024-05-06, or call on 12/05/2024. The phone costs 1299.99",
    "ISBN 978-0-306-40615-7, ISBN 0306406152, ZIP 02134-1234, host 172.16.254.100",
    "01.02.2020 12:30, 2020-01-02 03:04:05.123456789, 0.0123456789, 1 234 567 890",
    "01 02 03 04 05 06 07 08 09 10",
    " ".join(map(str, range(3001, 3013))),
]


@pytest.mark.parametrize("form", FORMS)
def test_nearly_all_made_up_secrets_are_found_whole(form):
    assert len(misses(form, seed=1, count=100)) <= 2


@pytest.mark.parametrize(("kind", "marked"), [(kind, marked) for kind in FOUND for marked in FOUND[kind]])
def test_the_match_is_the_secret_alone(kind, marked):
    text = re.sub("[«»]", "", marked)
    expected = [(secret, kind) for secret in re.findall("«(.*?)»", marked)]
    assert [(text[start:end], found) for start, end, found in built_in(text)] == expected


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_has_no_secret(text):
    assert built_in(text) == []


def test_searching_everywhere_finds_the_same(monkeypatch):
    rng = random.Random(0)
    texts = [made_up(form, rng)[0] for form in FORMS for _ in range(10)]
    texts += ORDINARY + [re.sub("[«»]", "", marked) for group in FOUND.values() for marked in group]
    texts += ["\n".join(rng.sample(texts, 3)) for _ in range(100)]
    found = list(map(built_in, texts))

    def everywhere(text):
        return [(rule, rule.pattern.finditer(text, overlapped=rule.is_number)) for rule in WORDS + NUMBERS]

    monkeypatch.setattr(detectors, "_searches", everywhere)
    assert list(map(built_in, texts)) == found


@pytest.mark.parametrize(
    "unit", ["1", "0 ", "1-", "a", "a.", "a@", "password: a", "token=", "://a:", "eyJ-", "-----BEGIN PRIVATE KEY-----"]
)
def test_time_is_linear(unit):
    def seconds(length):
        began = time.process_time()
        built_in(unit * (length // len(unit)))
        return time.process_time() - began

    assert seconds(40_000) < 30 * seconds(4_000) + 0.1


def test_the_libraries_are_imported_only_for_a_number():
    script = (
        "import sys; sys.modules.update(phonenumbers=None, stdnum=None)\n"
        "from memojax.audit.detectors import built_in; assert built_in('a@b.example')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
