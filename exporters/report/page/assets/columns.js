// The columns of the table of layers: what each sorts by, and what its cells show.

/** `value` gives what a line sorts by, and `cell` shows that. `wide` columns leave a narrow screen. */
function columnsOf({ network, main, baseline, phases }) {
  const figure = (key, title, value, cell, wide = true) => ({ key, title, value, cell, wide, figure: true });
  const text = (key, title, value, cell) => ({ key, title, value, cell, wide: true, ascending: true });
  const name = { key: "name", title: "Layer", value: (line) => line.label, ascending: true };
  const op = text("op", "Op", (line) => line.op ?? null, (value, line) => value ?? (line.kind === "layer" ? UNMEASURED : ""));
  const backend = text("backend", "Backend", (line) => backendText(line, main, baseline) || null, backendCell);
  if (baseline) {
    const [before, after] = [baseline, main].map((side) => (line) => side.typical(line, view.measure));
    const change = (line) => after(line) - before(line);
    const time = (ns) => duration(ns || null);
    return [
      name,
      { ...figure("change", "Change", change, changeCell, false), size: (line) => Math.abs(change(line)) },
      figure("growth", "%", (line) => after(line) / before(line) || null, (_, line) => growth(before(line), after(line))),
      figure("a", "A", before, time, false), figure("b", "B", after, time, false), op, backend,
    ];
  }
  const ofLayers = (value) => (line) => (line.kind === "layer" ? value(line) : null);
  const blank = (write) => (value, line) => (value === null && line.kind !== "layer" ? "" : write(value));
  const rate = (cost) => (line) => (line.kind === "part" ? null : main.rate(line, cost));
  const times = phases.length
    ? phases.map((side) => figure(side.phase, capitalised(side.phase), (line) => side.typical(line, "mean"), duration, false))
    : [
      figure("trend", "Trend", (line) => trendOf(main.trend(line)), (_, line) => sparkline(main.trend(line))),
      figure("p50", "p50", (line) => main.spread(line)[0], duration, false),
      figure("p99", "p99", (line) => main.spread(line)[1], duration),
    ];
  const repeats = network.series.calls || network.rows.some((row) => row.parent);
  const calls = figure("calls", "Calls", ofLayers((line) => main.calls(line)), blank((n) => (n >= 0 ? count(n) : UNMEASURED)));
  const share = (line) => main.share(line);
  return [
    name, { ...figure("share", "Share", share, shareCell, false), size: share }, ...times, ...(repeats ? [calls] : []),
    op, backend,
    ...(phases.length ? [] : [
      figure("flops", "FLOP/s", rate("flops"), blank((x) => prefixed(x, ""))),
      figure("bytes", "Bytes/s", rate("bytes"), blank((x) => prefixed(x, ""))),
    ]),
    { ...figure("order", "Order", (line) => line.rows[0] + 1, (n, line) => (line.kind === "layer" ? n : "")), ascending: true },
  ];
}

/** A layer's backends in turn, such as "CpuAcc → CpuRef"; or all those of a group. */
function backendText(line, main, baseline) {
  const backends = new Set([...(baseline?.backends(line) ?? []), ...main.backends(line)]);
  return [...backends].join(line.children ? ", " : " → ") || (line.backend ?? "");
}

function backendCell(text, { fallbacks = [] }) {
  const title = fallbacks.map(printable).join("\n");
  return element("span", { className: title ? "declined" : "", title }, text ?? "");
}

function bar(fraction, kind = "") {
  const filled = element("span", { className: kind });
  filled.style.width = `${Math.min(fraction || 0, 1) * 100}%`;
  return element("span", { className: "bar" }, filled);
}

const shareCell = (share, _, largest) => element("span", {}, percent(share), bar(share / largest));

const changeCell = (ns, _, largest) =>
  element("span", {}, signed(ns), bar(Math.abs(ns) / largest, ns > 0 ? "slower" : "faster"));

function trendOf(medians) {
  const known = medians.filter(Boolean);
  return known.length ? known.at(-1) / known[0] : null;
}

/** From zero up, so that noise looks as small as it is. */
function sparkline(values) {
  const top = highest(values) || 1;
  const steps = values.map((value, i) => `V${20 - (18 * (value ?? 0)) / top}H${(110 * (i + 1)) / values.length}`);
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  path.setAttribute("d", `M0 20${steps.join("")}V20Z`);
  svg.setAttribute("class", "spark");
  svg.setAttribute("viewBox", "0 0 110 20");
  svg.append(path);
  return svg;
}
