"""What a config should make of the data: the family, and each column's role or why it has none."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks.names import TEXT, filled
from ..blocks.vocabulary import reserved_names
from ..config import suggestion
from ..errors import SnowglmError
from ..formats import FORMATS
from ..formats.blocks import quoted
from ..inputs import columns
from .leaks import gives_away
from .profiles import Look, Profile

_ID_WORDS = {"id", "uuid", "guid", "key", "index", "idx", "code", "zip", "postcode", "sku"}
_ID_WORDS |= {"unnamed", "zipcode", "phone"}
_CALENDAR_WORDS = {"month", "hour", "weekday", "dow", "dayofweek", "quarter", "season"}
_CLASS_WORDS = {"class", "label", "category", "type", "species", "digit", "kind"}
_VALUE_WORDS = {"values", "value", "vals", "counts", "count", "weights", "strengths"}
_NUMBER_LIKE = (
    r"^[-+−(]?[$€£¥]? ?[-+]?[\d.,][\d.,'’ \x{a0}\x{202f}]*([eE][-+]?\d+)?-?\)? ?[%$€£¥]?$"
)
_ENOUGH_ROWS, _FEW_VALUES, _MOST_SOFTMAX_CLASSES = 20, 20, 100
_MOST_NAMES_COMPARED = 2000


@dataclass
class Advice:
    data: dict[str, Any]
    """The keys of the config's section."""
    family: str
    why: str
    left_out: dict[str, str] = field(default_factory=dict)
    """By column, the reason."""
    warnings: list[str] = field(default_factory=list)


def advise(look: Look, label: str, target: str | None) -> Advice:
    if target is None and label == "labels" and look.formats <= {"snow", "vw"}:
        target = "targets"
    if label == target:
        raise SnowglmError("--label and --target name the same column. For classes, give --label")
    outcome, group = _column(look, label, "--label"), target and _column(look, target, "--target")
    if group and not _can_be_names(group, look, surely=False):
        raise SnowglmError(f"--target {target}: only text and whole numbers can name targets")
    advice = _task(look, outcome, group or None)
    advice.data |= {"numeric": [], "categorical": [], "sparse": []}
    others = {name: p for name, p in look.profiles.items() if name not in (label, target)}
    if look.formats == {"vw"}:
        advice.data |= {name: name for name in ("weight", "offset") if others.pop(name, None)}
    if advice.family == "poisson" and (
        exposure := next(filter(_is_exposure, others.values()), None)
    ):
        advice.data["exposure"] = others.pop(exposure.name).name
    for name, profile in list(others.items()):
        if reason := _obstacle(profile, look):
            advice.left_out[name] = reason
            del others[name]
    for keys, values in _sparse_pairs(list(others.values()), look):
        advice.data["sparse"].append({"keys": keys, "values": values})
        del others[keys], others[values]
    _add_features(advice, list(others.values()), outcome, look)
    advice.left_out = {n: advice.left_out[n] for n in look.profiles if n in advice.left_out}
    for name in filter(None, (label, target, *advice.data["categorical"])):
        if alike := _lookalikes(look.profiles[name]):
            advice.warnings.append(f"in column {quoted(name)}, {alike} count as different names")
    return advice


def _column(look: Look, name: str, option: str) -> Profile:
    if name not in look.profiles:
        hint = suggestion(name, look.profiles) or f". It has {', '.join(list(look.profiles)[:30])}"
        raise SnowglmError(f"{option} {name}: the data has no such column{hint}")
    if reason := _obstacle(look.profiles[name], look):
        raise SnowglmError(f"{option} {name} can't be used: it {reason}")
    return look.profiles[name]


def _task(look: Look, label: Profile, target: Profile | None) -> Advice:
    """Which of the two columns is what, and the family."""
    data = {"target": target and target.name, "label": label.name}
    classes = label.name
    if label.is_list and target:
        if not (target.is_list and _are_parallel(target, label)):
            raise SnowglmError(
                f"--label {label.name} holds lists, so --target must hold lists of the same "
                "lengths. For lists of classes, drop --target"
            )
        if not (label.low == label.high == 1 and look.formats == {"snow"}):
            return Advice(data, *_family(label, look))
        classes = target.name
    elif label.is_list:
        if not _can_be_names(label, look, surely=False):
            raise SnowglmError(
                f"--label {label.name} holds lists: --target must name their targets"
            )
    else:
        family, why = _family(label, look)
        if family != "softmax" or target or label.distinct <= _MOST_SOFTMAX_CLASSES:
            return Advice(data, family, why)
    why = "With no label, each class that the target column names is learned against the rest."
    return Advice({"target": classes}, "bernoulli", why)


def _family(label: Profile, look: Look) -> tuple[str, str]:
    if not label.is_number:
        if odd := text_among_numbers(label):
            raise SnowglmError(f"--label {label.name} can't be used: it {odd}")
        if _is_mostly_unique(label) or columns.is_moment(label.element):
            raise SnowglmError(f"--label {label.name} is neither a number nor a class that recurs")
        return "softmax", f"The label is one of {label.distinct:,} classes."
    if label.has_nan:
        raise SnowglmError(f"--label {label.name} holds NaN. Make that null, to skip those rows")
    numbers = columns.numbers(label.values).astype(np.float64)
    present = {label.low, label.high, *np.unique(numbers)[:3].tolist()}
    if label.is_whole and (present <= {0, 1} or present <= {-1, 1}):
        return "bernoulli", "The label is yes or no."
    if label.is_whole and label.distinct == 2 and len(numbers) >= _ENOUGH_ROWS:
        return "softmax", "The label is one of two classes."
    is_numbering = (
        label.is_whole and label.low in (0, 1) and label.high - label.low < label.distinct
    )
    if is_numbering and _words(label) & _CLASS_WORDS and not _is_mostly_unique(label):
        return "softmax", "The label seems to number classes. If not: gaussian or poisson."
    if look.is_complete and label.low >= 0:  # Else an unread row might be out of range.
        gaps = numbers / max(label.high, 1e-300)
        gaps -= gaps.mean() if len(gaps) else 0
        skew = (gaps**3).sum() * len(gaps) ** 0.5 / max((gaps**2).sum() ** 1.5, 1e-300)
        if label.high <= 1:
            family = "beta" if label.low > 0 and label.high < 1 else "bernoulli"
            return family, "The label is a proportion."
        if label.is_whole and label.low <= 1 and skew > 0.3:
            return "poisson", "The label is a count, in proportion to data.exposure if that is set."
        if label.low > 0 and skew > 1.5:
            return "gamma", "The label is positive, with a long tail."
    others = "poisson for counts, gamma for positive amounts, " * (label.low >= 0)
    others += "softmax for classes" * (label.is_whole and label.distinct <= _MOST_SOFTMAX_CLASSES)
    return "gaussian", "The label is a number." + f" Or {others.rstrip(', ')}." * bool(others)


def _is_exposure(profile: Profile) -> bool:
    is_given = profile.is_number and not (profile.is_list or profile.has_null or profile.has_nan)
    return (
        profile.name.lower() == "exposure" and is_given and 0 < profile.low <= profile.high < np.inf
    )


def _obstacle(profile: Profile, look: Look) -> str | None:
    """Why no config could use a column."""
    if profile.is_repeated or not profile.name:
        return "has no name of its own"
    if absent := look.shards - profile.shards:
        return f"is missing from {quoted(min(absent).rpartition('/')[2])}"
    if columns.name_type(profile.element) is None:
        return f"is of type {quoted(str(profile.type))}"
    if profile.type == pa.null() or (profile.is_number and profile.low > profile.high):
        return "is empty"
    if profile.is_number and not np.isfinite([profile.low, profile.high]).all():
        return "holds an infinite value"
    if columns.is_text(profile.element) and profile.element != TEXT:
        try:
            profile.values.cast(TEXT)
        except pa.ArrowException:
            return "holds bytes that are not text"
    return None


def _can_be_names(profile: Profile, look: Look, surely: bool = True) -> bool:
    """Text files can name things by any number. Others need whole ones, in every row."""
    if not profile.is_number or pa.types.is_boolean(profile.element):
        return True
    is_certain = look.is_complete or look.formats <= {*FORMATS} or not surely
    fits = profile.is_whole and max(-profile.low, profile.high) < 2.0**63
    return fits and (is_certain or pa.types.is_integer(profile.element))


def _sparse_pairs(profiles: list[Profile], look: Look) -> list[tuple[str, str]]:
    """Give each list of strengths the nearest list of names that runs parallel to it."""
    lists = [profile for profile in profiles if profile.is_list]
    free = {p.name for p in lists if _can_be_names(p, look) and not _holds_strengths(p)}
    pairs = []
    for place, values in enumerate(lists):
        nearest = [*reversed(lists[:place]), *lists[place:]] if _holds_strengths(values) else []
        if keys := next((p for p in nearest if p.name in free and _are_parallel(p, values)), None):
            pairs.append((keys.name, values.name))
            free.remove(keys.name)
    return pairs


def _holds_strengths(profile: Profile) -> bool:
    is_called_so = profile.is_number and bool(_words(profile) & _VALUE_WORDS)
    return pa.types.is_floating(profile.element) or is_called_so


def _are_parallel(one: Profile, other: Profile) -> bool:
    equal = pc.equal(pc.list_value_length(one.sample), pc.list_value_length(other.sample))
    return not equal.false_count


def _add_features(advice: Advice, profiles: list[Profile], label: Profile, look: Look) -> None:
    reserved = {*reserved_names([]), *(f"{p.name} (missing)" for p in profiles)}
    usable = []
    for profile in profiles:
        reason = "has a reserved name" if profile.name in reserved else _drawback(profile, look)
        if reason:
            advice.left_out[profile.name] = reason
        else:
            usable.append(profile)
    is_class = advice.family == "softmax" or "label" not in advice.data
    for profile in usable:
        role = "categorical" if _is_category(profile, look) else "numeric"
        is_alone = len(usable) == 1 and not advice.data["sparse"]
        if not is_alone and (leak := gives_away(profile, label, is_class)):
            advice.left_out[profile.name] = f"gives the label away: {leak}"
        else:
            advice.data[role].append(profile.name)


def _drawback(profile: Profile, look: Look) -> str | None:
    """Why a column would make a poor feature."""
    if profile.is_list:
        is_bare = _holds_strengths(profile) or not _can_be_names(profile, look)
        return "holds lists of numbers, with no list of keys beside it" if is_bare else None
    if profile.name in ("tag", "qid") and look.formats <= {"vw", "libsvm"}:
        return "is an id"
    is_same = profile.low == profile.high if profile.is_number else profile.distinct == 1
    if is_same and not (profile.has_null or profile.has_nan):
        return "is constant"
    if pa.types.is_temporal(profile.element):
        return "is a time. Derive features such as the weekday, or set data.order_by to it"
    if profile.element == TEXT and (odd := text_among_numbers(profile)):
        return odd
    if profile.element == TEXT and profile.distinct > _FEW_VALUES:
        spaces = filled(pc.count_substring(profile.values, " "), 0).mean()
        if spaces >= 4 and profile.distinct > len(profile.values) / 10:
            return "is free text. A column with lists of its words could be categorical"
    if _is_category(profile, look) and _is_mostly_unique(profile):
        return "is an id, or has values too rare to learn from"
    if profile.is_number and profile.is_whole and look.rows >= _ENOUGH_ROWS:
        is_dense = profile.high - profile.low + 1 == look.rows
        is_rising = not profile.has_null and (np.diff(profile.keys) > 0).all()
        if profile.distinct == len(profile.sample) and (is_dense or is_rising):
            return "numbers the rows"
    return None


def _is_category(profile: Profile, look: Look) -> bool:
    if profile.is_list or not profile.is_number or pa.types.is_boolean(profile.element):
        return True
    words = _words(profile)
    is_cyclic = words & _CALENDAR_WORDS or {"day", "week"} <= words
    is_name = words & _ID_WORDS or (is_cyclic and 0 <= profile.low <= profile.high <= 24)
    return bool(is_name) and _can_be_names(profile, look)


def _is_mostly_unique(profile: Profile) -> bool:
    return len(profile.values) >= _ENOUGH_ROWS and profile.distinct > len(profile.values) / 2


def text_among_numbers(profile: Profile) -> str | None:
    """Quantities that were read as text would pass for categories. Codes such as 007 are those."""
    if profile.element != TEXT or profile.distinct <= _FEW_VALUES or _words(profile) & _ID_WORDS:
        return None
    distinct = profile.values.unique()
    is_like = pc.match_substring_regex(distinct, _NUMBER_LIKE)
    if is_like.true_count < 0.8 * len(distinct):
        return None
    plain = pc.match_substring_regex(distinct, r"^-?\d+(\.\d+)?$")
    if len(odd := distinct.filter(pc.invert(plain))):
        return f"has numbers, but also text such as {quoted(odd[0].as_py())}"
    is_code = pc.match_substring_regex(distinct, r"^0\d|^\d{16}").true_count
    return None if is_code else "has numbers, but as text, or with some text among them"


def _lookalikes(profile: Profile) -> str | None:
    """Two names that differ only in letter case, spaces, a full stop or Unicode form."""
    if profile.element != TEXT:
        return None
    first_spellings: dict[str, str] = {}
    for name in profile.values.unique()[:_MOST_NAMES_COMPARED].to_pylist():
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (first := first_spellings.setdefault(folded, name)) != name and folded:
            return f"{first[:40]!a} and {name[:40]!a}"
    return None


def _words(profile: Profile) -> set[str]:
    """Those of the name: ``userId`` and ``user_id`` have the same."""
    return {
        w.lower() for w in re.findall(r"^ID(?=[a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+", profile.name)
    }
