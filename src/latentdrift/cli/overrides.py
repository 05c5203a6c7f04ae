"""Quote file names and column names on the command line, which Hydra's grammar would reject or read as numbers."""

import os
import re
import shlex

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

_PATH_SETTING = re.compile(r".*(path|_dir|_directory|_file|_folder)|hydra\.(run|sweep)\.dir|task\.sweep")
_NAME_SETTING = re.compile(
    r"data\.(outputs|inputs|states|targets|time|group|sheet|\w+_column)|task\.(metrics|label_column)|objective"
    r"|logger\.(project|entity|tags)"
)
_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<key>[\w.]+)=(?P<value>.+)", re.DOTALL)
_LIST, _CHOICE_SWEEP = re.compile(r"\[(.*)\]"), re.compile(r"choice\((.*)\)")
_QUOTED_ELEMENT_OR_CHARACTER = re.compile(r"""(?<![^,[(])\s*(?:'(?:\\.|[^'])*'|"(?:\\.|[^"])*")|\\?.""", re.DOTALL)


def is_path_setting(key: str) -> bool:
    return _PATH_SETTING.fullmatch(key) is not None


def quote_argument(argument: str) -> str:
    """Return a command-line argument in which Hydra reads each path or name as it was typed, with `~` expanded."""
    match = _OVERRIDE.fullmatch(argument)
    if match is None:
        return argument
    is_path = is_path_setting(match["key"])
    if not is_path and not _NAME_SETTING.fullmatch(match["key"]):
        return argument
    return f"{match['prefix']}{match['key']}={_quote_elements(match['value'], is_path)}"


def describe_parse_error(override: str) -> str:
    key, separator, value = override.partition("=")
    if not separator or _parse_override(f"{key}=0") is None:
        return f"cannot parse the argument {shlex.quote(override)}; an override has the form key=value"
    if match := _LIST.fullmatch(value):
        elements = _split_elements(match[1]) or [match[1]]
        quoted_override = f"{key}=[{','.join(_quote_element(element, is_path=False) for element in elements)}]"
    else:
        quoted_override = f"{key}={_quote_text(value)}"
    needs_single_quotes = re.search(r'["$`\\!]', quoted_override)
    shell_word = shlex.quote(quoted_override) if needs_single_quotes else f'"{quoted_override}"'
    return f"cannot parse the value of {key}; to pass it as text, write {shell_word}"


def _quote_elements(text: str, is_path: bool) -> str:
    return ",".join(_quote_element(element, is_path) for element in _split_elements(text) or [text])


def _quote_element(text: str, is_path: bool) -> str:
    text = text.strip()
    if (match := _LIST.fullmatch(text)) and _split_elements(match[1]):
        return f"[{_quote_elements(match[1], is_path)}]"
    if (match := _CHOICE_SWEEP.fullmatch(text)) and _split_elements(match[1]):
        return _quote_elements(match[1], is_path)  # the same sweep; `choice` would remove the quotes
    if not text:
        return text

    override = _parse_override(f"key={text}")
    value = text if override is None else override.value()
    if is_path and isinstance(value, str) and value.startswith("~"):
        return _quote_text(os.path.expanduser(value))
    if override is None:
        return _quote_text(text)
    is_number = type(value) in (int, float)
    # In a name setting, a number that prints as it was typed may be a column index, and stays a number.
    is_misread = is_number if is_path else isinstance(value, bool) or (is_number and str(value) != text)
    return _quote_text(text) if is_misread else text


def _split_elements(text: str) -> list[str] | None:
    """Split at the commas outside brackets and quotes. Return None if the brackets are unbalanced."""
    elements, depth = [""], 0
    for token in _QUOTED_ELEMENT_OR_CHARACTER.findall(text):
        if token in ("[", "(", "{"):
            depth += 1
        elif token in ("]", ")", "}"):
            depth -= 1
        if depth < 0:
            return None
        if token == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += token
    return elements if depth == 0 else None


def _parse_override(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except OverrideParseException:
        return None


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
