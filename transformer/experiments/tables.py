"""A comparison as a table. Names and values stay text in every format."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformer.config.metrics import LEVEL, OF_THE_LOSS, TITLES, is_better_low, is_learned, title_of
from transformer.errors import UserError, suggest

BY_SUFFIX = {"txt": "text", "md": "markdown", "tex": "latex", "csv": "csv", "json": "json", "html": "html"}

Cells = list[list[str]]  # The first row is the header.
Columns = dict[str, list[str]]

_MOST_KEY_COLUMNS = 4
_MOST_CHANGES_IN_A_CELL = 8  # More go below the table, or they would push the scores out of sight.
_OWN_TITLES = ("run", "n", "sd", "parameters", "tokens", "minutes", "perplexity", "difference", "state", "loss")
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "[": "{[}",  # After a row's end, these two would be read as its options.
    "*": "{*}",
}
_LATEX = str.maketrans(_ESCAPES)


def render(comparison: dict[str, Any], format: str, columns: Sequence[str], names: Mapping[str, str]) -> str:
    layouts = {"text": _text, "markdown": _markdown, "latex": _latex, "html": _html}
    if format not in (known := (*layouts, "paper", "csv", "json")):
        raise UserError(f"There is no format {format!r}. {suggest(format, known)}")
    comparison = _renamed(comparison, names)
    if format in ("json", "csv"):
        if columns:
            raise UserError(f"--format={format} has every column. Leave out --columns.")
        return _csv(comparison) if format == "csv" else json.dumps(comparison, ensure_ascii=False)
    every, notes = _of_scaling(comparison) if comparison["scaling"] else _for_reading(comparison)
    for title in (title for title in columns if title.casefold() not in map(str.casefold, every)):
        raise UserError(f"This table has no column {title!r}. {suggest(title, every)}")
    by_title = {title.casefold(): title for title in every}
    chosen = [next(iter(every)), *(by_title[title.casefold()] for title in columns)]
    if format == "paper" and not comparison["scaling"]:
        return _paper(comparison, {title: every[title] for title in chosen})
    every = {title: every[title] for title in chosen} if columns else every
    return layouts.get(format, _latex)(_cells(every), list(map(_one_line, notes)))


def _renamed(comparison: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    shown = "scaling" if comparison["scaling"] else "rows"
    known = [row["name"] for row in comparison[shown]]
    for name in (name for name in names if name not in known):
        raise UserError(f"There is no row {name!r} to rename. {suggest(name, known)}")
    rows = [row | {"name": names.get(row["name"], row["name"])} for row in comparison[shown]]
    return comparison | {shown: rows, "baseline": names.get(comparison["baseline"], comparison["baseline"])}


def _cells(columns: Columns) -> Cells:
    return [list(map(_one_line, row)) for row in (columns, *zip(*columns.values(), strict=True))]


def _number(metric: str) -> str:
    """A researcher's may be of any scale."""
    return (
        "{:.2f}"
        if metric in (*TITLES, "perplexity") or is_learned(metric)
        else "{:.4f}"
        if metric in OF_THE_LOSS
        else "{:.4g}"
    )


def _flops(count: float | None) -> str:
    return f"{count:.2e}".replace("e+", "e") if count else ""


def _of_scaling(comparison: dict[str, Any]) -> tuple[Columns, list[str]]:
    series = comparison["scaling"]

    def shown(template: str, key: str) -> list[str]:
        return ["" if one[key] is None else template.format(one[key]) for one in series]

    columns = {
        "variant": shown("{}", "name"),
        "budgets": [str(len(one["points"])) for one in series],
        "exponent": shown("{:.3f}", "exponent"),
        "multiplier": shown("{:.2f}", "multiplier"),
        "95% interval": ["", *shown("{0[0]:.2f} to {0[1]:.2f}", "multiplier_interval")[1:]],
        f"at {comparison['metric']}": shown("{:.3f}", "at_loss"),
        "prediction error": shown("{:+.2%}", "prediction_error"),
    }
    notes = [_verdict(one, series[0]["name"]) for one in series[1:] if one["multiplier"]]
    notes += ["The prediction is of the largest budget's loss, from a fit without it."] * any(
        columns["prediction error"]
    )
    return {title: cells for title, cells in columns.items() if any(cells)}, notes


def _verdict(variant: dict[str, Any], baseline: str) -> str:
    (low, high), name = variant["multiplier_interval"], variant["name"]
    if low <= 1 <= high:
        return f"These runs do not tell {name} from {baseline}. More budgets would narrow the interval."
    needs = f"{baseline} needs {variant['multiplier']:.2f} times as much compute for the same loss"
    return f"{name} is {'better' if low > 1 else 'worse'}: {needs}."


def _paper(comparison: dict[str, Any], chosen: Columns) -> str:
    """LaTeX with the chosen columns, and then every metric."""
    rows = comparison["rows"]
    cells = [[text.translate(_LATEX) for text in row] for row in _cells(chosen)]
    cells[0][0], notes = "Model", []
    for metric, signature in comparison["metrics"].items():
        number, each = _number(metric), [row["metrics"][metric] for row in rows]
        scores = [one["score"] for one in each if one["score"] is not None]
        best = number.format((min if is_better_low(metric) else max)(scores, default=0))
        title = _one_line(title_of(metric))
        cells[0].append(title.translate(_LATEX) + r" $\downarrow$" * is_better_low(metric))
        notes += [f"{title}: {signature}"] * bool(signature)
        for line, row, one in zip(cells[1:], rows, each, strict=True):
            if one["score"] is None:
                line.append("diverged" if row["diverged"] else "--")
                continue
            text = number.format(one["score"])
            text = rf"\textbf{{{text}}}" if text == best else text
            text += rf"\,{{\scriptsize$\pm${number.format(one['score_sd'])}}}" if one["score_sd"] is not None else ""
            is_significant = one["p_corrected"] is not None and one["p_corrected"] < LEVEL
            line.append(text + r"\rlap{$^\dagger$}" * is_significant)
    caption = (
        f"The best is in bold, and a dagger marks a difference from {comparison['baseline']} at p < {LEVEL}, "
        "with Holm's correction for the number of rows."
    )
    notes += ["After a mean over seeds comes their standard deviation."] * any(row["seeds"] > 1 for row in rows)
    layout = [*_numeric(_cells(chosen)), *[True] * len(comparison["metrics"])]
    return _tabular(_aligned(cells), layout, list(map(_one_line, [caption, *notes])))


def _for_reading(comparison: dict[str, Any]) -> tuple[Columns, list[str]]:
    """The columns and the notes below them. A column with nothing in it is left out."""
    rows, metric = comparison["rows"], title_of(comparison["metric"])
    baseline = next(row for row in rows if row["name"] == comparison["baseline"])
    keys = _short_keys(list(baseline["settings"]))
    usual = next((row for row in (baseline, *rows) if _is_run(row)), baseline)  # A file has no settings.

    def shown(template: str, *names: str) -> list[str]:
        values = (
            [(row | {f"published_{k}": v for k, v in row["published"].items()}).get(n) for n in names] for row in rows
        )
        return ["" if None in found else template.format(*found) for found in values]

    def changes(row: dict[str, Any]) -> dict[str, Any]:
        settings = row["settings"].items() if _is_run(row) else ()
        return {keys[key]: value for key, value in settings if row is usual or value != usual["settings"][key]}

    where = ", ".join(filter(None, (f"data.{comparison['split']}", comparison["set"])))
    notes, columns = [f"Scores on {where}."] if _is_run(usual) else [], {"run": shown("{}", "name")}
    if len(keys) <= _MOST_KEY_COLUMNS:
        columns |= {key: [_value(changes(row).get(key, "")) for row in rows] for key in keys.values()}
    else:
        notes.append(f"{usual['name']} has {_assignments(changes(usual))}.")
        columns["changes"] = []
        for row in rows:
            changed = {} if row is usual else changes(row)
            is_long = len(changed) > _MOST_CHANGES_IN_A_CELL
            columns["changes"].append(f"{len(changed)} keys" if is_long else _assignments(changed))
            notes += [f"{row['name']} has {_assignments(changed)}."] * is_long
    number = _number(comparison["metric"])
    columns |= {
        "parameters": shown("{:,}", "parameters"),
        "non-embedding": shown("{:,}", "non_embedding_parameters"),
        "tokens": [f"{row['slots'] / 1e6:,.1f}M" * bool(row["slots"]) for row in rows],
        "FLOPs": [_flops(row["flops"]) for row in rows],
        "minutes": [f"{row['minutes']:,.0f}" * bool(row["slots"]) for row in rows],
        "n": shown("{}", "seeds") if any(row["seeds"] > 1 for row in rows) else [],
        "state": [
            f"{row['diverged']} diverged" if row["seeds"] and row["diverged"] else "diverged" * bool(row["diverged"])
            for row in rows
        ],
        "perplexity": shown("{:.2f}", "perplexity"),
        "published ppl": shown("{:.2f}", "published_perplexity"),
        metric: list(map("".join, zip(shown(number, "score"), shown(f" ± {number}", "interval"), strict=True))),
        "published BLEU": shown("{:.1f}", "published_bleu"),
        "sd": shown(number, "score_sd"),
        "difference": shown(number.replace(":", ":+"), "difference"),
        "p test set": shown("{:.3f}", "p_test_set"),
        "p seeds": shown("{:.3f}", "p_seeds"),
        "beyond the noise of": [
            "" if row["exceeds"] is None else ", ".join(row["exceeds"]) or "nothing" for row in rows
        ],
    }
    for name in list(comparison["metrics"])[1:]:
        scores = (row["metrics"][name]["score"] for row in rows)
        columns[title_of(name)] = ["" if one is None else _number(name).format(one) for one in scores]
    subsets = [] if comparison["set"] else dict.fromkeys(subset for row in rows for subset in row["sets"])
    for subset in subsets:
        columns[f"{metric} {subset}"] = [
            number.format(row["sets"][subset]) if subset in row["sets"] else "" for row in rows
        ]
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    notes += ["The main score is the first set's, as a mean of its directions. --set chooses another."] * bool(subsets)
    notes += [f"A lower {metric} is better."] * is_better_low(comparison["metric"])
    notes += ["± is the 95% bootstrap interval."] * any(row["interval"] is not None for row in rows)
    notes += ["Scores are means over n seeds, and sd is their standard deviation."] * ("sd" in columns)
    if "difference" in columns:
        notes.append(
            f"Differences are from {baseline['name']}, and count at p < 0.05, with no correction for their number."
        )
        is_known = "p seeds" in columns
        notes.append(
            "The noise of the seed is " + ("pooled over all rows." if is_known else "unknown: no row has two.")
        )
    return columns, notes


def _is_run(row: dict[str, Any]) -> bool:
    return row["runs"][0]["seed"] is not None


def _short_keys(keys: list[str]) -> dict[str, str]:
    """Without their group, where that leaves no doubt."""
    ends = [key.rpartition(".")[2] for key in keys] + list(_OWN_TITLES)
    return {key: end if ends.count(end) == 1 else key for key, end in zip(keys, ends, strict=False)}


def _assignments(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={_value(value)}" for key, value in values.items())


def _value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _aligned(cells: Cells, escape: Callable[[str], str] = str) -> Cells:
    columns = [list(map(escape, column)) for column in zip(*cells, strict=True)]
    padded = [
        [(str.rjust if is_numeric else str.ljust)(cell, max(map(len, column))) for cell in column]
        for column, is_numeric in zip(columns, _numeric(cells), strict=True)
    ]
    return list(map(list, zip(*padded, strict=True)))


def _numeric(cells: Cells) -> list[bool]:
    return [all(re.fullmatch(r"[-+\d.,eM%± ]*", cell) for cell in column[1:]) for column in zip(*cells, strict=True)]


def as_text(cells: Cells) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _aligned([list(map(_one_line, row)) for row in cells]))


def _text(cells: Cells, notes: list[str]) -> str:
    return "\n".join([as_text(cells), "", *notes])


def _markdown(cells: Cells, notes: list[str]) -> str:
    def escape(text: str) -> str:
        # An underscore within a word is no emphasis.
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = ("| " + " | ".join(map(escape, row)) + " |" for row in cells)
    rule = "|" + "".join("--:|" if is_numeric else "---|" for is_numeric in _numeric(cells))
    return "\n".join([header, rule, *rows, "", *map(escape, notes)])


def _latex(cells: Cells, notes: list[str]) -> str:
    return _tabular(_aligned(cells, lambda text: text.translate(_LATEX)), _numeric(cells), notes)


def _tabular(cells: Cells, are_numeric: list[bool], notes: list[str]) -> str:
    """It needs the booktabs package."""
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    layout = "".join("r" if is_numeric else "l" for is_numeric in are_numeric)
    lines = [
        rf"\begin{{tabular}}{{{layout}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join([*(f"% {note}" for note in notes), *lines])


def _html(cells: Cells, notes: list[str]) -> str:
    def row(tag: str, texts: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    # The classes keep a notebook's MathJax away from dollar signs.
    table = row("th", cells[0]) + "".join(row("td", texts) for texts in cells[1:])
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table><p>{html.escape(" ".join(notes))}</p></div>'
    )


def _csv(comparison: dict[str, Any]) -> str:
    """Every value unrounded. A spreadsheet would run text that starts like a formula, so it gets an apostrophe."""

    def flat(row: dict[str, Any]) -> dict[str, Any]:
        values = {comparison["metric"] if key == "score" else key: value for key, value in row.items() if key != "runs"}
        values |= {name: one["score"] for name, one in values.pop("metrics").items()}
        published = {f"published_{key}": value for key, value in values.pop("published").items()}
        published |= {f"{comparison['metric']}/{subset}": value for subset, value in values.pop("sets").items()}
        values |= {"exceeds": ", ".join(row["exceeds"] or ())}
        return {"name": row["name"]} | values.pop("settings") | values | published

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    def of_variant(one: dict[str, Any]) -> dict[str, Any]:
        ends = dict(zip(("multiplier_low", "multiplier_high"), one["multiplier_interval"] or (None, None), strict=True))
        return {
            key: value for key, value in one.items() if not isinstance(value, list) and key != "multiplier_interval"
        } | ends

    rows, text = (
        list(map(of_variant, comparison["scaling"] or ())) or list(map(flat, comparison["rows"])),
        io.StringIO(),
    )
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue().removesuffix("\n")
