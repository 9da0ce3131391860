"""The built-in patterns of secrets, each with the check that a match must pass.

`phonenumbers` and `stdnum` are imported where they are used, since a study runs without them.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import regex


class Rule(NamedTuple):
    kind: str
    pattern: Any  # Its group `secret` is the secret, or else the whole match is.
    check: Callable[[str], object]
    hints: tuple[str, ...]  # A text in small letters that has none of these has no match.

    @property
    def is_number(self) -> bool:
        """A number is written in groups, so its pattern may take in a neighbour that is no part of it."""
        return self.kind not in ("key", "email")


def _rule(kind: str, pattern: str, check: Callable[[str], object] = bool, hints: str = "") -> Rule:
    return Rule(kind, regex.compile(pattern, regex.V1), check, tuple(hints.split("|")))


_CHANGE = regex.compile(r"\d(?=\D)|[A-Z](?=\d)|[a-z](?=[^a-z])")
_KEY_PREFIX = regex.compile(
    r"(?i)([a-z_-]*(key|token|secret)|gh[pousr]|github_pat|hf|npm|[sprk]k|xox[abprs]|glpat)[_-]"
)
_STAND_IN = regex.compile(
    r"""(?x) (.)\1*$ | [$%]?(\{.*\}|<.*>|\[.*\]|\(\w+\)s?)$ | \$([A-Z_]+|[a-z_]+)$ | %(s\b|[A-Z_]+%$)
    | (?i:(my|the|new|db)?[ _-]?(pass(word|wd|phrase)?|pwd|secret|token)$ | .*(\byour|x{4}|\*{3}|\.{3}|redacted))
    | (?i:required|optional|incorrect|invalid|expired|missing|unknown|hidden|string|changed)$"""
)
# A call, an index, an attribute, a name of several words, a path, or a word such as "20-year-old".
_CODE = regex.compile(
    r"[(\[{]?(?:[A-Z]*+[a-z_.]{2,}+\d{0,2}+)++[(\[]|[(\[{]?[a-z_]{2,}+(?:\.[a-z_]\w++)++$"
    r"|[A-Z_]++$|[a-z_]*_[a-z_]*$|(?:/[a-z]\w*+){2}|\d\d?(?:-[a-z]++)++$"
)


def _is_random(text: str) -> bool:
    """Tells a key from a name, by how often it changes between digits, capitals and small letters.

    A capital before a small letter is no change. Fewer changes do if the text calls itself a key.
    """
    body = max(regex.split("[_.-]", text), key=len)
    changes = len(_CHANGE.findall(body))
    if _KEY_PREFIX.match(text):
        return changes >= max(2, len(body) / 8)
    return not body.isalpha() and changes >= len(body) / 4


def _is_value(text: str) -> bool:
    """Tells a value from what stands in for one, such as `${PASSWORD}` or `****`."""
    return not _STAND_IN.match(text)


def _is_password(text: str) -> bool:
    """Tells a password from the code or the word that may follow the same label."""
    is_word = regex.fullmatch(r"\W?\p{L}\p{Ll}*+(?:[-'/]\p{Ll}++|\p{Lu}\p{Ll}{3,}+)*+[!?]?|\d++(?:[.-]\w++)++", text)
    return _is_value(text) and not is_word and not _CODE.match(text)


def _is_token(text: str) -> bool:
    """Asks more than `_is_password`, since "token" and "secret" have other meanings."""
    is_mixed = _digits(text) or len(_CHANGE.findall(text)) >= max(4, len(text) / 6)
    return bool(is_mixed) and any(map(str.isalpha, text)) and _is_value(text) and not _CODE.match(text)


def _digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


def _has_digits(least: int, most: int) -> Callable[[str], bool]:
    return lambda text: least <= len(_digits(text)) <= most


def _is_card(text: str) -> bool:
    from stdnum import luhn

    return len(_digits(text)) >= 14 and luhn.is_valid(_digits(text))


def _is_ssn(text: str) -> bool:
    from stdnum.us import ssn

    return ssn.is_valid(_digits(text))


def _is_iban(text: str) -> bool:
    """Checks the country's length and layout. In capitals, a number with wrong check digits is still private."""
    from stdnum import iban

    if text.isupper():
        text = text[:2] + iban.calc_check_digits(text) + text[4:]
    return iban.is_valid(text, check_country=False)


def _is_phone(text: str, region: str = "DE") -> bool:
    """Checks a number against its country's numbering plan. The default region reads 00 as a plus sign."""
    import phonenumbers

    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(text, region))
    except phonenumbers.NumberParseException:
        return False


def _grouping(text: str) -> tuple[int, ...]:
    return tuple(map(len, regex.findall(r"\d+", text)))


@functools.cache
def _regions_by_grouping() -> dict[tuple[int, ...], set[str]]:
    """Returns the regions that group a number's digits in each way, where it has no 0 in front."""
    import phonenumbers

    regions = collections.defaultdict(set)
    for region in phonenumbers.SUPPORTED_REGIONS:
        for line in (phonenumbers.PhoneNumberType.MOBILE, phonenumbers.PhoneNumberType.FIXED_LINE):
            example = phonenumbers.example_number_for_type(region, line)
            if example:
                written = phonenumbers.format_number(example, phonenumbers.PhoneNumberFormat.NATIONAL)
                regions[_grouping(written.lstrip("(0"))].add(region)
    return dict(regions)


def _is_national_phone(text: str) -> bool:
    """Checks that some region both has the number and writes it so, since most digits are a number somewhere."""
    grouping = _grouping(text)
    if sum(grouping) < 9 or set(grouping[1:]) <= {3}:  # Thousands are written in threes.
        return False
    return any(_is_phone(text, region) for region in _regions_by_grouping().get(grouping, ()))


def _is_trunk_phone(text: str) -> bool:
    """Checks the length of a number that starts with 0. Only a short one ends in a pair, or has fewer than 9 digits."""
    grouping = _grouping(text)
    least = 8 if grouping[-2:] == (2, 2) else 9
    most = 11 if len(grouping) > 3 and grouping[-1] == 2 else 13
    return least <= sum(grouping) <= most


def _email(letter: str) -> str:
    local = rf"{letter}(?:[{letter}.+%\-]|(?<=\b[OoDd])'){{0,63}}+"
    return rf"(?<!{letter}){local}@(?:[{letter}\-]{{1,63}}+\.){{1,8}}[{letter}&&\p{{L}}]{{2,24}}(?!{letter}|-\w)"


def _number(pattern: str, label: str = "") -> str:
    """Makes a pattern match no part of a longer number or word, and only soon after the `label` if there is one."""
    after_label = rf"(?<=(?i:{label})(?:[^\d\n.]|\b\d\d?\b|(?<=\b\w{{1,3}})\.){{0,32}}\s{{0,4}})" if label else ""
    return rf"(?<![0-9A-Za-z_+]|\d[.:-]|[A-Z]-)(?=[\d+(]){after_label}(?:{pattern})(?![0-9A-Za-z_]|[.-]\d)"


# Scripts without spaces run right up to an address.
_SPACED_LETTER = r"[\w--[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}]]"
_BASE64 = "[A-Za-z0-9+/=]"
_PASSWORDS = "password|passwd|passphrase|passcode|pwd|passwort|mot de passe|contraseña|пароль|密码|パスワード"
_PASSWORD_HINTS = f"pass|pw|identified by|{_PASSWORDS}"
_PASSWORD = rf"(?i:(?:{_PASSWORDS})(?:[_-]?(?:\d|hash|value))?|(?<![a-z])(?:pw|(?<=_)pass|pass(?=[:=]))|identified by)"
_KEY = "(?:api|access|account|auth|private|license|encryption)[ _-]?key"
_TOKEN = rf"(?i:secret|token(?!iz|_type)|credential|{_KEY}|[?&]sig)\w{{0,12}}+"
_STATE = r"\w+(?:ed|en|ing|ble|ure|ive|ect|ent|ong)\b"
# What joins a label to its value, as in `**Password:** `, `password for the router is: ` or `"password" => `.
_MARKS = r"""[ \t*"'`\]]{0,4}"""
_OWNER = r"(?: (?:for|to|of|on)(?: [\w@.'-]{1,40}+){1,4}?)?"
_VERB = r"(?: (?:is|was|ist|est|es|(?:has been |is |was )?(?:set|reset|changed) to|to)(?: now| still)?\b|是|为|は)"
_SIGN = r"(?:=>|:=|[:=>|](?!=)|-(?= ))"
_GAP = r"(?:\*\*(?=\s))?\s{0,8}+"
_IS = rf"{_OWNER}{_MARKS}(?:{_VERB} ?{_SIGN}?|{_SIGN}){_GAP}"
_OPEN = r"""(?:\*\*|["'`\u201c\u2018])"""
_QUOTED = (
    r"""(?|(["'`]|\*\*)(?![),;])(?P<secret>(?:(?!\1)\S){4,256}+|[a-z]++(?: [a-z]++){2,7}) ?\1(?!\w)"""
    r"""|([\u201c\u2018])(?P<secret>[^\s\u201d\u2019]{4,256}+)[\u201d\u2019])"""
)
# A bare value ends before a closing tag, the next field of a connection string, and a sentence's punctuation.
_BARE = r"""(?P<secret>(?:(?!</|[;&,]\w[\w ]{2,24}=|[.,;:)\]}]++(?![!#-&(-~]))[[!-~\p{Latin}]--["'`]]){6,256}+)"""

# Of two matches that overlap, the one that is listed first counts.
WORDS = [
    _rule(
        "key",
        r"-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----\s*+(?:[\w-]{1,20}: [^\n]{0,200}+\s++){0,5}"
        rf"(?P<secret>{_BASE64}{{16,}}+(?:\s++{_BASE64}{{16,}}+)*+(?:(?:\s++{_BASE64}++){{1,2}}(?=\s*+-----END))?)",
        hints="private key",
    ),
    _rule(
        "key",
        r"(?a)https://(?:hooks\.(?:slack|zapier)\.com|(?:\w+\.)?discord(?:app)?\.com/api/webhooks"
        r"|[\w.-]{1,80}\.office\.com/webhook\w{0,2}|chat\.googleapis\.com/v1/spaces)/[\w/@%?&=-]{20,}+",
        _is_value,
        "hook|chat.googleapis",
    ),
    _rule("key", r"""://[^\s:/"]{0,64}+:(?!\d+[,;?])(?P<secret>[^\s/"]{3,128})@(?=[\w\[])""", _is_value, "@"),
    _rule("email", _email(_SPACED_LETTER), hints="@"),
    _rule("email", _email(r"\w"), hints="@"),
    _rule(
        "key",
        rf"(?a)(?i:authorization{_MARKS}[:=,]{_MARKS}(?:[a-z-]{{3,10}} ++)?|bearer )"
        r"(?P<secret>[\w+/~-]{8,}+(?:[.:|][\w+/~-]++)*+=*+)",
        _is_password,
        "authorization|bearer ",
    ),
    _rule(
        "key",
        r"(?a)\b(?:(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{35}|(?<!-)(?:eyJ[\w-]{8,}+|SG)\.[\w-]{8,}+\.[\w-]{8,}+)",
        hints="akia|asia|aiza|eyj|sg.",
    ),
    _rule(
        "key",
        r"(?a)\b(?:sk|xox[abprs]|glpat|github_pat)[_-][\w-]{16,250}",
        _is_random,
        "sk-|sk_|xox|glpat|github_pat",
    ),
    _rule("key", rf"{_PASSWORD}(?:{_IS}| ){_QUOTED}", _is_value, _PASSWORD_HINTS),
    _rule("key", rf"{_PASSWORD}(?:{_IS}| (?=\S{{0,32}}\d)){_OPEN}?+{_BARE}", _is_password, _PASSWORD_HINTS),
    # A plain word is a password only if it stands alone after a colon, or after "my password is" and is no state.
    _rule(
        "key",
        rf"{_PASSWORD}(?:{_VERB}?\**:(?:\*\*)? |(?<=\b[Mm]y (?:\w{{1,12}} )?password) is (?!{_STATE}))"
        rf"(?P<secret>\p{{L}}[\p{{L}}-]{{5,63}}+)(?=\.?[ \t]*+(?:[\r\n]|$)|\. )",
        _is_value,
        _PASSWORD_HINTS,
    ),
    _rule("key", r"(?:curl [^\n]{0,200}?)(?:-u|--user) ['\"]?[\w.@-]{1,64}+:" + _BARE, _is_value, "curl "),
    _rule(
        "key",
        rf"{_TOKEN}{_IS}{_OPEN}?+"
        rf"(?P<secret>(?a:[\w!#$%+/@^~-]){{8,}}+(?:(?a:[.*?][\w!#$%+/@^~-]++))*+=*+)(?![(\[])",
        _is_token,
        "secret|token|credential|key|sig",
    ),
    _rule(
        "iban",
        r"(?a)\b[A-Za-z]{2}\d\d(?:[ -]?(?=[a-z]{0,3}[A-Z\d]|[a-z]{4} ?\d)[^\W_]{4}){2,7}(?:[ -]?[^\W_]{1,3})?\b",
        _is_iban,
    ),
    _rule(
        "key",
        r"(?a)(?<![\w/+-])(?=[\w-]{16})(?!0x\w{0,30}\b)(?:[A-Za-z]{2,12}+[_-]){0,3}[A-Za-z0-9]{16,128}+(?![\w/+=-])",
        _is_random,
    ),
]

_PHONE_LABEL = (
    r"(?<!i)phone|(?<![a-z])(?:tel|t[eé]l[eé]?[fp]\w+|tél|mobile?|m[oó]vil|cell|celular"
    r"|handy|fax|whatsapp|sms|call|dial|ring|hotline)(?![a-z])"
    r"|\b(?:reach|reached|contact|text) (?:\w+ )?(?:at|on)|\b(?:my|your|his|her|our|their|contact) number"
    r"|电话|手机|联系|電話|携帯|전화|телефон"
)
_SSN_LABEL = r"ssn|social security|\bss#|\bitin\b"
_GROUPS = r"(?:(?:[./]| ?-? ?)(?:\(\d{1,5}\)|\d{1,14}+)){1,7}"
_NORTH_AMERICAN = r"(?:\(\d{3}\)[ -]?|[2-9]\d\d[ ./-])\d{3}[ .-]\d{4}"
_NOT_DECIMAL = r"(?!\+?\d+\.\d+(?![ .]?\d))"
_NOT_DATE = r"(?!\d\d?[./-]\d\d?[./-]\d{4}\b|(?:19|20)\d\d(?:[./-]\d\d?[./-]\d\d?|[ /-]+(?:19|20)\d\d)\b)"

# These are searched for only in runs of digits and their separators.
NUMBERS = [
    _rule(
        "phone",
        _number(rf"{_NOT_DECIMAL}(?:\+ ?[1-9]\d{{0,14}}+|\(\+\d{{1,3}}\)|00 ?[1-9]\d{{0,2}}(?=[ -]))(?:{_GROUPS})?"),
        _is_phone,
    ),
    _rule("phone", _number(rf"\+1 ?{_NORTH_AMERICAN}|{_NOT_DECIMAL}\+[1-9]{_GROUPS}"), _has_digits(9, 15)),
    _rule(
        "card",
        _number(
            r"(?:[3-6]\d{3}|2[2-7]\d\d(?=(?:[ .-]?\d){12}\b))"
            r"(?:(?:[ .-]\d{4}){3}|[ -]?\d{6}[ -]?\d{4,5}|\d{12}(?:\d{3})?)"
        ),
        _is_card,
    ),
    _rule("ssn", _number(r"(?!000)\d{3}-\d\d-\d{4}")),
    _rule("ssn", _number(r"\d{3}[ .-]?\d\d[ .-]?\d{4}", _SSN_LABEL), _has_digits(9, 9)),
    _rule("ssn", _number(r"\d{3} \d\d \d{4}"), _is_ssn),
    _rule(
        "phone",
        _number(f"(?:1[ .-]?)?{_NORTH_AMERICAN}"),
        _has_digits(10, 11),
    ),
    _rule(
        "phone",
        _number(r"(?:[08] ?)?\((?!19\d\d|20\d\d)\d{2,5}\) ?\d{2,8}+(?:[ -]\d{2,5}+){0,3}"),
        _has_digits(9, 12),
    ),
    _rule(
        "phone",
        _number(
            rf"(?<!ISBN\W{{0,3}}){_NOT_DATE}(?!0123456789|\d{{5}}-\d{{4}}\b)"
            rf"0[1-9]\d{{0,9}}+(?:(?:[ ./-]| [/-] )\d{{2,10}}+){{0,4}}"
        ),
        _is_trunk_phone,
    ),
    _rule(
        "phone",
        _number(rf"(?<!(?: \d{{1,5}}){{3}} ){_NOT_DATE}[1-9]\d{{0,4}}+(?:[ -]\d{{2,6}}+){{1,4}}"),
        _is_national_phone,
    ),
    _rule(
        "phone",
        _number(rf"{_NOT_DATE}{_NOT_DECIMAL}(?:\d|\(\d{{1,5}}\)){_GROUPS}", _PHONE_LABEL),
        _has_digits(7, 13),
    ),
]
