"""Reads durations and local times as people type them."""

import re
from datetime import datetime, time, timedelta

from llmtop.engine.common.errors import InputError

SECONDS_OF_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
AMOUNT = rf"(\d{{1,6}}(?:[.,]\d+)?|an?\b)\s*({'|'.join(sorted(SECONDS_OF_UNIT, key=len, reverse=True))})"
DURATION = re.compile(rf"-?(?:{AMOUNT}\s*)+(?:ago)?")
DAYS_BACK = {"today": 0, "yesterday": 1}
YEAR_FIRST = re.compile(r"\d{4}")
LONGEST_TIME = 100  # characters
EXAMPLES = "2h, 15:30, yesterday or 2026-12-24 15:30"


def seconds_in(text: str) -> float | None:
    """Read a duration such as 90m, 1h30m or "2 hours ago". Give None for any other text."""
    text = text.strip().lower()
    if len(text) > LONGEST_TIME or not DURATION.fullmatch(text):
        return None
    amounts = re.findall(AMOUNT, text)
    return sum(
        (1 if number[0] == "a" else float(number.replace(",", "."))) * SECONDS_OF_UNIT[unit] for number, unit in amounts
    )


def duration(text: str) -> float:
    """Serve as the type of an option. A bare number counts days."""
    seconds = seconds_in(text) or seconds_in(f"{text}d")
    if not seconds:
        raise InputError(f"'{text}' is no duration. Give one such as 30d or 12h.")
    return seconds


def read_date(text: str, day: datetime, flag: str) -> tuple[datetime, bool]:
    """Read a date or a time, and take what it lacks from `day`. Tell also whether it names a time of day."""
    from dateutil import parser

    try:
        if text.isdecimal() and len(text) < len("20261224"):
            raise InputError(f"{flag} {text} may be an hour, a day or a duration. Give one such as {EXAMPLES}.")
        moment = parser.parse(text, default=day)
        if not YEAR_FIRST.match(text) and (other := parser.parse(text, default=day, dayfirst=True)) != moment:
            raise InputError(f"{flag} {text} may be {moment:%Y-%m-%d} or {other:%Y-%m-%d}. Give it in that form.")
        return moment, moment.hour == parser.parse(text, default=day + timedelta(hours=1)).hour
    except (ValueError, OverflowError):
        raise InputError(f"{flag} '{text}' is no time that llmtop can read. Give one such as {EXAMPLES}.") from None


def latest_past(moment: datetime, text: str, now: datetime, flag: str) -> datetime:
    """A history has no future. So 23:00 in the morning is last night's, and so it is with weekdays and years."""
    if moment.tzinfo or moment <= now:
        return moment
    for days in (1, 7, 365):
        earlier, _ = read_date(text, datetime.combine(now.date() - timedelta(days), time()), flag)
        if earlier <= now:
            return earlier
    return moment


def timestamp_of(moment: datetime, flag: str) -> float:
    """Refuse a local time that the change to or from summer time skips or repeats."""
    try:
        first, second = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
    except (ValueError, OverflowError, OSError):
        raise InputError(f"{flag} {moment} is too far from now. Give a time such as {EXAMPLES}.") from None
    if first != second:
        how = "came twice" if first < second else "was skipped"
        example = datetime.fromtimestamp(first).astimezone().isoformat(timespec="minutes")
        raise InputError(f"{flag} {moment:%Y-%m-%d %H:%M} {how} when the clocks changed. Give it as in {example}.")
    return first


def read_time(text: str, flag: str, now: datetime, *, since_s: float | None = None) -> float:
    """Give the seconds since 1970. The end of a span has its start in `since_s`.

    An end that is a day is that day's end, and one that is only a time of day is the first such after the start.
    """
    text = " ".join(text.lower().split())[:LONGEST_TIME]
    if text == "now":
        return now.timestamp()
    if (seconds := seconds_in(text)) is not None:
        return now.timestamp() - seconds
    words = [word for word in text.split() if word != "at"]
    named_day = next((word for word in words if word in DAYS_BACK), None)
    rest = " ".join(word for word in words if word != named_day).replace("noon", "12:00").replace("midnight", "0:00")
    day = datetime.combine(now.date() - timedelta(DAYS_BACK.get(named_day or "", 0)), time())
    moment, has_time = read_date(rest, day, flag) if rest or not named_day else (day, False)
    if not named_day:
        moment = latest_past(moment, rest, now, flag)
    if since_s is not None and not has_time:
        moment += timedelta(days=1)
    elif since_s and not named_day and not moment.tzinfo:
        start = datetime.fromtimestamp(since_s)
        same_day, _ = read_date(rest, datetime.combine(start.date(), time()), flag)
        next_day, _ = read_date(rest, datetime.combine(start.date() + timedelta(1), time()), flag)
        moment = next((each for each in (same_day, next_day) if each > start), moment)
    return timestamp_of(moment, flag)
