"""The measurements as Markdown."""

from benchmarks.jobs import ALL_WAYS


def rounded(x):
    return float(f"{x:.2g}")


def figure(x):
    return f"{rounded(x):,g}"


def duration(seconds):
    seconds = rounded(seconds)
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def _table(header, lines):
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def _ratio(row):
    cells = [f"`{row['name']}`", row["size"], duration(row["later"]), duration(row["first"])]
    cells.append(f"{row['peak']:,.0f}")
    if "peer" not in row:
        return [*cells, "none", "", "", ""]
    warm, cold = (rounded(row[f"peer_{when}"] / row[when]) for when in ("later", "first"))
    gap = "" if row["gap"] is None else f"{row['gap']:.0e}" if row["gap"] else "0"
    return [
        *cells,
        row["peer"],
        f"**{figure(warm)}**" if warm < 1 else figure(warm),
        figure(cold),
        gap,
    ]


def ratios(rows):
    header = (
        "Call",
        "Input",
        "Warm",
        "Cold",
        "MiB",
        "Fastest peer",
        "Warm ratio",
        "Cold ratio",
        "Gap",
    )
    return _table(header, map(_ratio, rows))


def ways(rows):
    def cells(row):
        times = (row["ways"].get(way) for way in ALL_WAYS)
        shown = ("" if x is None else f"{duration(x[1])} ({duration(x[0])})" for x in times)
        return f"`{row['name']}`", duration(row["later"]), *shown

    header = "Call", "Direct", "Frame", "`jit`", "`vmap`, each", "`grad`"
    return _table(header, [cells(row) for row in rows if row.get("ways")])


def merged(page, rows, order):
    """The page with these rows in place of its older ones for the same calls."""

    def call(line):
        return line.split("`")[1]

    for table in ratios, ways:
        header, rule, *fresh = table(rows).splitlines()
        before, rest = page.split(f"{header}\n{rule}\n")
        old, _, after = rest.partition("\n\n") if rest.startswith("|") else ("", "", rest[1:])
        kept = [x for x in old.splitlines() if call(x) in set(order) - set(map(call, fresh))]
        lines = sorted(kept + fresh, key=lambda line: order.index(call(line)))
        page = before + "\n".join([header, rule, *lines, "", after])
    return page
