"""The formats of strings.

llguidance's dates allow 2027-02-29 and its times a leap second in any minute, and its older releases lack
`uri`. So those formats become patterns. A format of keys does too, since a key can only have a pattern.
"""

# The standard's, which the guard checks. Any other only describes a string.
STANDARD_FORMATS = frozenset(
    [
        *("date", "time", "date-time", "duration", "email", "idn-email", "hostname", "idn-hostname"),
        *("ipv4", "ipv6", "uri", "uri-reference", "iri", "iri-reference", "uri-template", "uuid"),
        *("json-pointer", "relative-json-pointer", "regex"),
    ]
)
LLGUIDANCE_FORMATS = ("duration", "email", "hostname", "ipv4", "ipv6", "uuid")

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_FOURTH}|(?:00|{_FOURTH})00)"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:[0-9]{{4}}-(?:{_DAY})|{_LEAP_YEAR}-02-29)"

_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]+)?"
# A leap second comes at 23:59 UTC. The mask knows that minute in the zones that are whole hours away.
_LEAP_SECONDS = [
    *(rf"{hour:02}:59:60{_FRACTION}(?:\+{hour + 1:02}|-{23 - hour:02}):00" for hour in range(23)),
    f"23:59:60{_FRACTION}(?:[zZ]|[+-]00:00)",
]
_TIME = f"(?:{_MINUTE}:[0-5][0-9]{_FRACTION}(?:[zZ]|[+-]{_MINUTE})|{'|'.join(_LEAP_SECONDS)})"

_HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [
        f"(?:{_GROUP}:){{7}}(?:{_GROUP}|:)",
        f":(?::|(?::{_GROUP}){{1,7}})",
        *(f"(?:{_GROUP}:){{{before}}}(?::|(?::{_GROUP}){{1,{7 - before}}})" for before in range(1, 7)),
    ]
)


def _uri_character(others: str = "") -> str:
    """Those that RFC 3986 allows in each part of a URI, and some others."""
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_HOST = rf"(?:\[(?:{_IPV6})\]|{_uri_character()}*)"
_AUTHORITY = f"//(?:{_uri_character(':')}*@)?{_HOST}(?::[0-9]*)?(?:/{_uri_character(':@/')}*)?"
_PATH = f"/?(?:{_uri_character(':@')}{_uri_character(':@/')}*)?"
_QUERY = f"{_uri_character(':@/?')}*"

FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[tT]{_TIME}$",
    "uri": rf"^[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_AUTHORITY}|{_PATH})(?:\?{_QUERY})?(?:#{_QUERY})?$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "ipv4": rf"^{_OCTET}(?:\.{_OCTET}){{3}}$",
    "ipv6": f"^(?:{_IPV6})$",
}
