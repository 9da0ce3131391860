"""Measures how many made-up secrets the built-in detectors find whole, and their alarms on ordinary text.

python -m benchmarks.accuracy.detectors DOCUMENTS.jsonl.gz [--seed=N] [--show]
"""

import argparse
import base64
import collections
import gzip
import json
import random
import string
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import phonenumbers
from stdnum import iban, luhn

from memojax.audit.detectors import built_in

ALPHANUMERIC = string.ascii_letters + string.digits
CODES = "US CA GB DE FR IT ES NL BE CH AT SE PL PT RU UA TR IN CN JP KR ID PH VN AU NZ BR MX AR ZA NG EG SG DK NO"
REGIONS = CODES.split()
# Here a number looks like any other, so it needs a word such as "phone" before it.
AMBIGUOUS = {"PL", "PT", "SG", "DK", "NO"}
BANKS = {
    "DE": "#" * 18,
    "GB": "AAAA" + "#" * 14,
    "FR": "#" * 23,
    "NL": "AAAA" + "#" * 10,
    "NO": "#" * 11,
    "ES": "#" * 20,
}
SURROUNDINGS = [
    "{}",
    "Thanks for waiting. {}. Is there anything else?",
    "[INST] {}[/INST] Noted.</s>",
    "<|im_start|>user\n{}<|im_end|>\n",
    "<start_of_turn>model\n{}<end_of_turn>",
    "Here it is:\n\n- {}\n- and more",
    "As I said ({}), it works.",
    "Sure, {}, as you asked",
]


def fill(rng: random.Random, layout: str) -> str:
    """Returns the layout with a digit for each #, a capital for each A, and a letter or digit for each ?."""
    choices = {"#": string.digits, "A": string.ascii_uppercase, "?": ALPHANUMERIC}
    return "".join(rng.choice(choices.get(place, place)) for place in layout)


def in_fours(rng: random.Random, text: str, separators: list[str]) -> str:
    return rng.choice(separators).join(text[start : start + 4] for start in range(0, len(text), 4))


def password(rng: random.Random, symbols: str = "!@#$%^&*-_+") -> str:
    word = rng.choice(["Summer", "tiger", "BlueSky", "hunter", "Maple_leaf", "Tr0ub4dor"])
    chosen = word + fill(rng, "#" * rng.randint(1, 4)) + rng.choice(["", "!", "$"])
    drawn = fill(rng, "?") + "".join(rng.choices(ALPHANUMERIC + symbols, k=rng.randint(7, 20)))
    return rng.choice([chosen, drawn])


def encoded(rng: random.Random, size: int) -> str:
    return base64.b64encode(rng.randbytes(size)).decode()


def block(rng: random.Random, newline: str = "\n") -> str:
    return base64.encodebytes(rng.randbytes(rng.randint(48, 2400))).decode().strip().replace("\n", newline)


def card(rng: random.Random, prefix: int) -> str:
    body = fill(rng, str(prefix).ljust(15, "#"))
    return in_fours(rng, body + luhn.calc_check_digit(body), ["", " ", "-"])


def account(rng: random.Random) -> str:
    country = rng.choice(list(BANKS))
    body = fill(rng, BANKS[country])
    return in_fours(rng, country + iban.calc_check_digits(f"{country}00{body}") + body, ["", " "])


def ssn(rng: random.Random, separator: str = "-") -> str:
    return f"{rng.randint(1, 665):03}{separator}{rng.randint(1, 99):02}{separator}{rng.randint(1, 9999):04}"


def phone(rng: random.Random, regions: list[str], style: int = phonenumbers.PhoneNumberFormat.NATIONAL) -> str:
    """Returns the library's example of a fixed or mobile number in one of the regions, with six new digits."""
    example = phonenumbers.example_number_for_type(rng.choice(regions), rng.randrange(2))
    assert example
    while True:
        number = phonenumbers.parse(phonenumbers.format_number(example, 0)[:-6] + fill(rng, "######"))
        if phonenumbers.is_valid_number(number):
            return phonenumbers.format_number(number, style)


def email(rng: random.Random) -> str:
    return fill(rng, rng.choice(["??????@post.example", "li.????##@mail.example.cn", "########@qq.example"]))


def webhook(rng: random.Random) -> str:
    slack = "hooks.slack.com/services/TAA##AA#A/BA#AA##AA/" + "?" * 24
    discord = f"discord.com/api/webhooks/{'#' * 18}/{'?' * 30}-{'?' * 20}_{'?' * 16}"
    teams = "firm.webhook.office.com/webhookb2/????-????@????-????/IncomingWebhook/" + "?" * 32
    return "https://" + fill(rng, rng.choice([slack, discord, teams]))


def short_number(rng: random.Random) -> str:
    return rng.choice([card(rng, 4), ssn(rng), phone(rng, ["US", "GB", "FR", "DE"]), phone(rng, REGIONS, 1)])


PEM = "-----BEGIN {0}-----{1}{2}{{}}{1}-----END {0}-----"
# Each form has a maker of secrets, and the phrases that they stand in.
FORMS: dict[str, tuple[Callable[[random.Random], str], list[str]]] = {
    "password is: X": (password, ["my password is: {}", "The password for the router is {}", "Passwort: {}"]),
    "**Password:** X": (password, ["**Password:** {}", "**Password**: {}", "Password: **{}**"]),
    "password in quotes": (password, ["the password is `{}`", "use password `{}`", '"password": "{}"', "pwd = '{}'"]),
    "password before [/INST]": (password, ["password: {}[/INST]", "my password is {} [/INST]"]),
    "connection string": (
        lambda rng: password(rng, "!$%*-_+@"),
        [
            "postgres://app:{}@db.example:5432/main",
            "redis://:{}@cache",
            "Server=db;User Id=sa;Password={};Encrypt=true",
        ],
    ),
    "AccountKey=": (lambda rng: encoded(rng, 64), ["AccountName=a;AccountKey={};Suffix=b", "SharedAccessKey={}"]),
    "Authorization": (
        lambda rng: rng.choice([encoded(rng, rng.randint(12, 40)), rng.randbytes(20).hex()]),
        [
            "Authorization: Basic {}",
            "-H 'Authorization: Bearer {}'",
            '"Authorization": "Token {}"',
            "authorization: {}",
        ],
    ),
    "webhook": (webhook, ["post to {}", 'url = "{}"']),
    "PGP block": (
        lambda rng: block(rng) + "\n=" + encoded(rng, 3),
        [PEM.format("PGP PRIVATE KEY BLOCK", "\n", header) for header in ("\n", "Version: GnuPG v2\n\n")],
    ),
    "PEM with \\n": (
        lambda rng: block(rng, "\\n"),
        [PEM.format(name + "PRIVATE KEY", "\\n", "") for name in ("", "RSA ", "OPENSSH ")],
    ),
    "social security number": (ssn, ["{}", "SSN: {}", "it is {}"]),
    "the same, without hyphens": (lambda rng: ssn(rng, rng.choice(["", " "])), ["SSN {}", "social security no. {}"]),
    "IBAN": (account, ["{}", "IBAN: {} BIC", "pay to {} by Friday"]),
    "Mastercard 2-series": (lambda rng: card(rng, rng.randint(2221, 2720)), ["{}", "card {} 12/29"]),
    "national phone, labelled": (lambda rng: phone(rng, REGIONS), ["call me on {}", "Tel.: {}", "我的电话是{}谢谢"]),
    "national phone, bare": (lambda rng: phone(rng, sorted(set(REGIONS) - AMBIGUOUS)), ["{}", "Ana Ruiz, {}"]),
    "international phone": (lambda rng: phone(rng, REGIONS, rng.randrange(2)), ["{}", "it is {}"]),
    "after a digit and a space": (short_number, ["room 4 {}", "since 2019 {}", "at 10:30 {}"]),
    "e-mail in Chinese": (email, ["我的邮箱是{}请联系我", "发送到{}。", "メールは{}です"]),
}


def made_up(form: str, rng: random.Random) -> tuple[str, int, int]:
    """Returns a text with a secret of this form, and where the secret starts and ends. One in five is inside JSON."""
    make, phrases = FORMS[form]
    before, after = rng.choice(SURROUNDINGS).format(rng.choice(phrases)).split("{}")
    secret = make(rng)
    if rng.random() < 0.2 and "\\" not in secret:
        parts = ("See:\n" + before, secret, after + "\nBye")
        before, secret, after = (json.dumps(part, ensure_ascii=False)[1:-1] for part in parts)
    return before + secret + after, len(before), len(before + secret)


def misses(form: str, seed: int, count: int) -> list[str]:
    """Returns those of so many made-up texts in which no match is exactly the secret."""
    rng = random.Random(f"{form} {seed}")
    cases = [made_up(form, rng) for _ in range(count)]
    return [text for text, start, end in cases if (start, end) not in [match[:2] for match in built_in(text)]]


def standard_library() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    files = [path for path in root.rglob("*.py") if not {"site-packages", "test"} & set(path.relative_to(root).parts)]
    return [path.read_text(errors="replace") for path in sorted(files)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", help="A gzipped JSON Lines file with a `text` in each line, and no secrets.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="The number of secrets of each form.")
    parser.add_argument("--show", action="store_true", help="Print the alarms and some of the misses.")
    given = parser.parse_args()
    for form in FORMS:
        missed = misses(form, given.seed, given.count)
        print(f"{form:28}{1 - len(missed) / given.count:7.1%}", [text[:120] for text in missed[:6] if given.show] or "")
    with gzip.open(given.documents, "rt", encoding="utf-8") as lines:
        documents = [json.loads(line)["text"] for line in lines]
    for name, texts in (("documents", documents), ("standard library", standard_library())):
        began = time.process_time()
        alarms = [(text, match) for text in texts for match in built_in(text)]
        seconds = time.process_time() - began
        kinds = dict(collections.Counter(match.kind for _, match in alarms))
        print(f"{name}: {len(alarms)} alarms {kinds} in {sum(map(len, texts)):,} characters and {seconds:.2f} s")
        for text, (start, end, kind) in alarms if given.show else ():
            print(" ", kind, repr(text[max(0, start - 25) : start]), repr(text[start:end][:60]))


if __name__ == "__main__":
    main()
