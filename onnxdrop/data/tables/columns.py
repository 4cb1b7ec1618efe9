"""Which of a table's columns are features, texts, ids and labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxdrop.card.facts import ANY_PAIR
from onnxdrop.cells import listing
from onnxdrop.data import fit
from onnxdrop.data.feed import Context
from onnxdrop.data.tables.numbers import is_missing, is_number
from onnxdrop.data.tables.table import PAIR_NAMES, TEXT_NAMES, Table, as_text, fold, mentioned_columns
from onnxdrop.errors import InputError
from onnxdrop.options.reading import KEYS
from onnxdrop.signature import InputSpec

# The key of the columns that go to a tokenizer.
TEXTS = ""
LABEL_NAMES = re.compile(r"(?i)(.*[ _.])?(label|class|category|target|truth|outcome)s?|y|y[ _]?true")
_OWNERS = "account|case|client|customer|employee|item|member|order|passenger|patient|product|record|row|sample|user"
_ID_NAMES = re.compile(
    rf"(?i:(.*[ _.])?(id|uuid)|id[ _.].*|idx|index|({_OWNERS})id|row(name)?s?|level_\d|unnamed: 0(\.\d)?)|.*[a-z]I[dD]"
)
# A row's number, or a measure such as the body mass index.
_INDEX_NAMES = re.compile(r"(?i).*[ _.](idx|index)")
# Two words, or a run of a script that is written without spaces.
_PHRASE = re.compile(r"[^\W\d_]\S*\s+\S*[^\W\d_]|[\u0e00-\u0eff\u3040-\u9fff]{4}")
_QUESTIONS, _CONTEXTS = re.compile("questions?|query"), re.compile("contexts?|passage|paragraph|document|text")
_FIRSTS = re.compile(rf"{_QUESTIONS.pattern}|queries|premise|(sentence|text)[1a]")
_SECONDS = re.compile(rf"{_CONTEXTS.pattern}|passages|documents|doc|answer|hypothesis|textpair|(sentence|text)[2b]")
# Parts of longer names.
_ASKING = re.compile("quer[yi]|question|search|premise")
_ANSWERING = re.compile("context|passage|paragraph|doc|answer|hypothesis|result|candidate")


@dataclass(frozen=True)
class Columns:
    """`inputs` has the columns of each input, and of TEXTS."""

    inputs: dict[str, list[int]]
    ids: list[int]
    labels: list[int]
    kept: list[int]


def choose_columns(table: Table, specs: Sequence[InputSpec], context: Context, tokenised: bool) -> Columns:
    options, before = context.options, context.options.remembered
    context.used |= set(KEYS)
    context.width = context.width or len(table.names)
    # Without names to go by, the options of a calibration hold for a table that is as wide as its own was.
    alike = before is not None and before.width == len(table.names) and not (before.features and any(table.names))

    def selected(option: str) -> list[int]:
        given, then = getattr(options, option), context.hint(option)
        if not given and then and (table.find(then) is not None or (alike and not re.search("[^0-9 ,:-]", then))):
            given = then
        return table.select(given) if given else []

    ids, excluded, kept, labels = map(selected, ("id_column", "exclude", "keep_columns", "label_column"))
    reserved = {*ids, *labels, *excluded}
    free = [column for column in range(len(table.names)) if column not in reserved]
    then = context.hint("columns") if alike and not (before and before.features) else ()
    plain, by_input = _selections(table, specs, options.columns or then or (), context)
    _tell_numbered(table, reserved.union(plain, *by_input.values()), context)
    plain, by_input = (
        [c for c in plain if c not in excluded],
        {k: [c for c in v if c not in excluded] for k, v in by_input.items()},
    )
    # A text can be its own id, but an id among numbers is a range that is off by one.
    for role, columns in (("labels", labels), ("ids", () if tokenised else ids)):
        if leaked := set(columns) & set(plain).union(*by_input.values()):
            raise InputError(f"column {min(leaked) + 1} of {table.name} holds the {role}: leave it out of --columns.")
    if before and before.features and not options.columns:
        names = [TEXTS] * tokenised + [spec.name for spec in specs]
        by_input = _remembered(
            table, {name: before.features[name] for name in names if name in before.features}, context
        )
        if needed := [column for columns in by_input.values() for column in columns if column in excluded]:
            raise InputError(f"the calibration was made on {table.titles(needed)}, so --exclude cannot leave it out.")
        used = {*kept, *(column for columns in by_input.values() for column in columns)}
        if by_input and (others := [column for column in free if column not in used and table.names[column]]):
            context.notices.add(
                "columns-left-out",
                f"{table.name}: left out {table.titles(others)}, which the calibration's rows did not have.",
            )
    if tokenised:
        guess = _question_and_context if context.texts == 2 else _text_columns
        found = by_input.get(TEXTS) or plain or guess(table, free, kept, context)
        _check_passage(table, found, context.texts)
        if before and len(made_on := before.features.get(TEXTS, ())) not in (0, len(found)) and not context.texts:
            raise InputError(
                f"the calibration was made on {listing(made_on)}, and does not hold for {table.titles(found)}. "
                "Name as many texts with --columns, or calibrate again."
            )
        by_input[TEXTS] = _in_first_order(table, found, TEXTS, context)
    else:
        by_input = _assign(table, specs, free, kept, plain, by_input, context)
    return Columns(by_input, ids, labels if options.label_column else [], kept)


def _remembered(table: Table, features: dict[str, list[str]], context: Context) -> dict[str, list[int]]:
    wanted = [name for names in features.values() for name in names]
    unnamed = not any(table.names) or (all(name.isdigit() for name in table.names if name) and not wanted[0].isdigit())
    if unnamed and len(features.get(TEXTS, ())) <= len(table.names):
        _tell_in_order(table, wanted, context)
        return {}
    if missing := [name for name in wanted if table.find(name) is None]:
        raise InputError(
            f"the calibration was made on the column {listing(missing, 4)}, which {table.name} lacks. "
            f"{table.describe_columns()} Rename them, or choose the features with --columns."
        )
    return {key: [column for name in names for column in table.select(name)] for key, names in features.items()}


def _tell_in_order(table: Table, names: list[str], context: Context) -> None:
    context.notices.add(
        "columns-in-order",
        f"{table.name} does not name its columns, so they are taken to be {listing(names, 4)}, in order.",
    )


def _selections(
    table: Table, specs: Sequence[InputSpec], asked: str | Sequence[str], context: Context
) -> tuple[list[int], dict[str, list[int]]]:
    """What --columns says: the columns for no input in particular, and those for each named one."""
    plain: list[int] = []
    by_input: dict[str, list[int]] = {}
    for selection in [asked] if isinstance(asked, str) else asked:
        name, mark, rest = selection.partition("=")
        if mark and any(spec.name == name for spec in specs):
            by_input.setdefault(name, []).extend(table.select(rest))
        elif not mark or name not in context.input_names:
            plain += table.select(selection)
    return plain, by_input


def _tell_numbered(table: Table, chosen: set[int], context: Context) -> None:
    """Say so where a number in the options was taken for a column's name, though it is another's position too."""
    asked = mentioned_columns(context.options)
    items = [[end.strip() for end in re.split("[:-]", item) if end.strip()] for item in re.split("[,=]", asked)]
    names = set(table.names)
    numbers = {end for ends in items if names.issuperset(ends) for end in ends if re.fullmatch("[0-9]{1,9}", end)}
    for column in sorted(chosen):
        name = table.names[column]
        if name in numbers and int(name) != column + 1 and 1 <= int(name) <= len(table.names):
            context.notices.add(
                "column-named-by-number",
                f"{table.name}: {name} is taken as the name of column {column + 1}, not as a position.",
            )
            return


def _assign(
    table: Table,
    specs: Sequence[InputSpec],
    free: list[int],
    kept: list[int],
    plain: list[int],
    by_input: dict[str, list[int]],
    context: Context,
) -> dict[str, list[int]]:
    """The columns of each input: those asked for, else the one of its own name, else all that are left."""
    assigned = {name: _in_first_order(table, columns, name, context) for name, columns in by_input.items()}
    required = [spec for spec in specs if not spec.optional and spec.name not in assigned]
    for spec in () if plain else specs:
        column = None if spec.name in assigned else _namesake(table, spec.name)
        if column in free and (len(required) > 1 or holds_lists(table, column) or fit.width(spec) == 1):
            assigned[spec.name] = _in_first_order(table, [column], spec.name, context)
    missing = [spec for spec in required or specs[: not assigned] if spec.name not in assigned]
    ordered, widths = plain or free, [fit.width(spec) for spec in specs]
    if len(missing) > 1 and not assigned and not any(table.names) and widths == [1] * len(ordered):
        _tell_in_order(table, [spec.name for spec in specs], context)
        return {spec.name: [column] for spec, column in zip(specs, ordered, strict=True)}
    if len(missing) > 1 and not assigned:
        raise InputError(
            f"the model has the inputs {listing([spec.name for spec in missing])}, and {table.name} has no columns of "
            "those names. For text, give --tokenizer. Otherwise give --columns INPUT=COLUMNS for each."
        )
    # The others may come from further files, unless all are single columns.
    if missing and assigned and not plain and len(specs) == len(context.input_names) == widths.count(1):
        raise InputError(
            f"the model has an input for each column, but {table.name} lacks "
            f"{listing([spec.name for spec in missing])}. {table.describe_columns()} Rename one, or give "
            f"--columns {missing[0].name}=COLUMN."
        )
    if len(missing) == 1 and (plain or not assigned):
        (spec,) = missing
        if plain:
            assigned[spec.name] = _in_first_order(table, plain, spec.name, context)
        else:
            assigned[spec.name] = _as_before(table, _features(table, free, kept, spec, context), spec, context)
    return assigned


def _namesake(table: Table, name: str) -> int | None:
    """An exporter writes an underscore for each character of a column's name that is no letter or digit."""
    if (column := table.find(name)) is not None:
        return column
    alike = [
        at
        for at, each in enumerate(table.names)
        if each and fold(re.sub(r"\W", "_", each)) == fold(re.sub(r"\W", "_", name))
    ]
    return alike[0] if len(alike) == 1 else None


def _in_first_order(table: Table, columns: list[int], name: str, context: Context) -> list[int]:
    """A range may find the first file's columns in another order in a later one. Other names stay as chosen."""
    by_name = {fold(table.names[column]): column for column in columns}
    if "" in by_name or len(by_name) < len(columns):
        return columns
    before = list(map(fold, context.features.setdefault(name, [table.names[column] for column in columns])))
    return [by_name[key] for key in before] if by_name.keys() == set(before) else columns


def _as_before(table: Table, columns: list[int], spec: InputSpec, context: Context) -> list[int]:
    """The columns in the order that they had in the first of several files."""
    names = [fold(table.names[column]) for column in columns]
    if not all(names) or len(set(names)) < len(names):
        return columns
    if spec.name not in context.features and len(names) > 1 and not table.ordered:
        context.notices.add(
            "column-order",
            f"{table.name}: the features are {table.titles(columns)}, in that order. --columns sets another.",
        )
    ordered = _in_first_order(table, columns, spec.name, context)
    if differing := set(map(fold, context.features[spec.name])) ^ set(names) if not context.options.remembered else ():
        raise InputError(
            f"{table.name} has other columns than the file before it: {listing(sorted(differing))} "
            "are not in both. Rename them, or choose by position with --columns."
        )
    return ordered


def _features(table: Table, free: list[int], kept: list[int], spec: InputSpec, context: Context) -> list[int]:
    """The free columns. Those that are kept, and those with no name, are features only if the model needs them."""
    unnamed = {column for column in free if not table.names[column] or table.names[column] == "Unnamed: 0"}
    if not any(table.names):
        unnamed = {column for column in free if not any(as_text(cell).strip() for cell in table.head.column(column))}
    unnamed.update(column for column in table.index_columns if column in free)
    unlike = {column for column in kept if holds_words(table, column) or _looks_like(table, column)}
    choices = [unnamed.union(kept), unnamed | unlike, unnamed, set(kept), set()]
    left = next((each for each in choices if len(set(free) - each) == fit.width(spec)), choices[0])
    if spare := sorted(unnamed & left - {*kept, *table.index_columns}):
        context.notices.add(
            "columns-left-out",
            f"{table.name}: left out the unnamed column {listing([column + 1 for column in spare])}.",
        )
    features = [column for column in free if column not in left]
    for column in features if len(features) > 1 and fit.fit_cells(len(features), fit.row_pattern(spec)) else ():
        if role := _looks_like(table, column):
            raise InputError(
                f"{table.name}: column {table.titles([column])} looks like {role}, but the model's width would make it "
                f"a feature. If it is none, give --exclude, and look for the feature that is missing. If it is one, "
                f"name the features with --columns, as in --columns {features[0] + 1}:{features[-1] + 1}."
            )
    return features


def is_index(table: Table, column: int) -> bool:
    """By its name or lack of one, or as a first column that counts the rows."""
    name = table.names[column]
    if column in table.index_columns or _ID_NAMES.fullmatch(name) or (not name and any(table.names)):
        return True
    if column and not _INDEX_NAMES.fullmatch(name):
        return False
    cells = [as_text(cell).strip() for cell in table.head.column(column)[:20]]
    counts = column == 0 and len(cells) > 3 and any(cells == [str(n + at) for at in range(len(cells))] for n in (0, 1))
    return counts or bool(
        _INDEX_NAMES.fullmatch(name) and len(set(cells)) == len(cells) and all(map(str.isdigit, cells))
    )


def _looks_like(table: Table, column: int) -> str | None:
    # Beside an x, a y is a coordinate.
    labelled = LABEL_NAMES.fullmatch(name := table.names[column]) and not (fold(name) == "y" and "x" in table.names)
    return "an index or an id" if is_index(table, column) else "a label" if labelled else None


def _text_columns(table: Table, free: list[int], kept: list[int], context: Context) -> list[int]:
    """The one column with a usual name for text, or else the one that holds words. Or the two of a pair."""
    if tuple(table.names[at] for at in free) == PAIR_NAMES:
        return free
    worded = [at for at in free if holds_words(table, at)]
    if context.options.pairs and (pair := _pair(table, [at for at in worded if at not in kept], context)):
        return pair
    named = [at for at in free if TEXT_NAMES.fullmatch(fold(table.names[at]))]
    unmarked = [at for at in worded if at not in kept and not _looks_like(table, at)]
    found = next(
        (each for each in (free, [at for at in named if at in worded], worded, unmarked) if len(each) == 1), None
    )
    if found is None:
        raise InputError(
            f"cannot tell which column of {table.name} holds the text. {table.describe_columns()} "
            "Name it with --columns, or name two for pairs of texts."
        )
    others = [at for at in worded if at not in (*found, *kept)]
    if texts := [at for at in others if _is_text(table, at)]:
        raise InputError(
            f"{table.name} has text in both {table.titles(found)} and {table.titles(texts)}. If the model takes pairs, "
            "name both with --columns FIRST,SECOND. Otherwise name the one that it reads."
        )
    if len(free) > 1:
        left = f", and {table.titles(others)} is left out" * bool(others)
        context.notices.add("text-column", f"{table.name}: the text is column {table.titles(found)}{left}.")
    return found


def _pair(table: Table, worded: list[int], context: Context) -> list[int]:
    """For a model that reads pairs: the columns that are named as one, or else its only two texts."""
    named = [[at for at in worded if names.fullmatch(fold(table.names[at]))] for names in (_FIRSTS, _SECONDS)]
    if all(len(each) == 1 for each in named):
        return [named[0][0], named[1][0]]
    texts = [at for at in worded if len(worded) == 2 or _is_text(table, at) if not _looks_like(table, at)]
    if context.options.pairs != ANY_PAIR or len(texts) != 2:
        return []
    pair = _asking_first(table, texts)
    if any(table.names) and len({_place_in_pair(table.names[at]) for at in pair}) == 1:
        context.notices.add(
            "text-column", f"{table.name}: the pair is {table.titles(pair)}, in that order. --columns sets another."
        )
    return pair


def _asking_first(table: Table, columns: list[int]) -> list[int]:
    return sorted(columns, key=lambda at: _place_in_pair(table.names[at]))


def _place_in_pair(name: str) -> int:
    """-1 for one such as query_text, 1 for one such as doc_title, and 0 if it does not tell."""
    name = fold(name)
    if _FIRSTS.fullmatch(name) or _SECONDS.fullmatch(name):
        return -1 if _FIRSTS.fullmatch(name) else 1
    return bool(_ANSWERING.search(name)) - bool(_ASKING.search(name))


def _is_text(table: Table, column: int) -> bool:
    """By its name, or by cells of several words. Ids, labels, categories, proper names and dates are not."""
    if _looks_like(table, column):
        return False
    if any(names.fullmatch(fold(table.names[column])) for names in (TEXT_NAMES, _QUESTIONS, _CONTEXTS)):
        return True
    return any(_PHRASE.search(text) and not text.istitle() for text in map(as_text, table.head.column(column)))


def _question_and_context(table: Table, free: list[int], kept: list[int], context: Context) -> list[int]:
    """The columns with their usual names, or else the only two that hold words."""
    named = [[at for at in free if names.fullmatch(fold(table.names[at]))] for names in (_QUESTIONS, _CONTEXTS)]
    worded = [at for at in free if holds_words(table, at) and at not in kept and not _looks_like(table, at)]
    if all(len(each) == 1 for each in named):
        return [named[0][0], named[1][0]]
    if len(worded) != 2:
        raise InputError(
            f"cannot tell which columns of {table.name} hold the question and its context. {table.describe_columns()} "
            "Name them with --columns QUESTION,CONTEXT."
        )
    found = _asking_first(table, worded)
    context.notices.add(
        "text-column",
        f"{table.name}: the question is column {table.titles(found[:1])}, asked of {table.titles(found[1:])}.",
    )
    return found


def _check_passage(table: Table, columns: list[int], wanted: int) -> None:
    if wanted and len(columns) != wanted:
        what = "one column of text" if wanted == 1 else "two columns, a question and its context"
        raise InputError(f"this task reads {what}, but --columns names {len(columns)}.")
    if wanted == 2 and _QUESTIONS.fullmatch(fold(table.names[columns[1]])):
        raise InputError(f"the question comes first, but --columns names {table.titles(columns)}. Swap them.")


def holds_lists(table: Table, column: int) -> bool:
    cells = table.head.column(column) if table.head.may_hold_objects(column) else ()
    return any(isinstance(cell, list | np.ndarray) for cell in cells)


def holds_words(table: Table, column: int) -> bool:
    cells = table.head.column(column) if table.head.may_hold_objects(column) else ()
    return any(isinstance(cell, str) and not is_missing(cell) and not is_number(cell) for cell in cells)
