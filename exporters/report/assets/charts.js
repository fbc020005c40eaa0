// The three charts. Each is made once, and redrawn in place as choices or live data change.

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

function draw(id, type, data, options, plugins = []) {
  Object.assign(Chart.defaults, { color: colour("soft"), borderColor: colour("line") });
  Chart.defaults.font.family = getComputedStyle(document.body).fontFamily;
  Object.assign(Chart.defaults.plugins.legend, { align: "end" });
  Object.assign(Chart.defaults.plugins.legend.labels, { boxWidth: 9, boxHeight: 9 });
  options = { animation: false, maintainAspectRatio: false, ...options };
  const chart = Chart.getChart(id);
  if (chart) Object.assign(chart, { data, options }).update();
  else new Chart(id, { type, data, options, plugins });
}

function series(label, name, data, more = {}) {
  const ink = colour(name);
  return { label, data, borderColor: ink, backgroundColor: ink, borderWidth: 2, pointRadius: 0, ...more };
}

/** Marks where each finding began. */
const onsetMarks = {
  id: "onsets",
  afterDatasetsDraw({ ctx, chartArea: area, scales }, _, { at }) {
    const shown = at.filter((inference) => inference >= scales.x.min && inference <= scales.x.max);
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour("red");
    ctx.font = `12px ${Chart.defaults.font.family}`;
    ctx.setLineDash([4, 3]);
    for (const inference of shown) {
      const x = scales.x.getPixelForValue(inference);
      ctx.stroke(new Path2D(`M${x} ${area.top}V${area.bottom}`));
      ctx.fillText("onset", x + 5, area.bottom - 6);
    }
    ctx.restore();
  },
};

/** `times` is the whole inference's windows, or one layer's. */
function drawLatency(windows, times, onsets) {
  const { first_inference: firsts, last_inference: lasts, unix_ns: starts } = windows;
  const points = (values) => values.map((y, i) => ({ x: (firsts[i] + lasts[i]) / 2, y }));
  const dots = { pointRadius: firsts.length < 12 ? 3 : 0 };
  const datasets = [
    series("median", "blue", points(times.p50_ns), dots),
    series("90th percentile", "pale", points(times.p90_ns), dots),
  ];
  // Rare stalls show in the mean alone, and so do the inferences that a device did not time.
  if (times.mean_ns) datasets.push(series("mean", "soft", points(times.mean_ns), { borderWidth: 1 }));
  if (highest(times.mean_wait_ns ?? []) > highest(times.p50_ns) / 100) {
    datasets.push(series("mean wait", "amber", points(times.mean_wait_ns), dots));
  }
  const timeOf = (inference) => starts[Math.max(firsts.findLastIndex((n) => n <= inference), 0)];
  const tick = (n) => (starts ? [`#${count(n)}`, clock(timeOf(n))] : `#${count(n)}`);
  const title = ([{ dataIndex: i }]) => [
    `Inferences ${count(firsts[i])} to ${count(lasts[i])}`,
    ...(starts ? [moment(starts[i])] : []),
  ];
  // A few stalled windows must not flatten the median.
  const top = highest(datasets.map((line) => highest(line.data.map((point) => point.y))));
  const ceiling = 2 * Math.max(highest(times.p50_ns), highest(times.mean_wait_ns ?? []));
  draw("latency", "line", { datasets }, {
    interaction: { mode: "index", intersect: false },
    scales: {
      x: {
        type: "linear", min: firsts[0], max: Math.max(lasts.at(-1), firsts[0] + 1),
        grid: { display: false },
        ticks: { callback: tick, precision: 0, maxRotation: 0, maxTicksLimit: 8, autoSkipPadding: 24, includeBounds: false },
      },
      y: {
        beginAtZero: true, max: top > ceiling ? ceiling : undefined,
        ticks: { callback: (ns) => trimmed(duration(ns)), maxTicksLimit: 6, includeBounds: false },
      },
    },
    plugins: {
      onsets: { at: onsets },
      tooltip: { callbacks: { title, label: (at) => `${at.dataset.label}: ${duration(at.raw.y)}` } },
    },
  }, [onsetMarks]);
}

/** Names the bars that have room for it. */
const barNames = {
  id: "names",
  afterDatasetsDraw(chart) {
    const { ctx } = chart;
    ctx.save();
    Object.assign(ctx, { textAlign: "center", textBaseline: "middle" });
    ctx.font = `11px ${Chart.defaults.font.family}`;
    chart.getDatasetMeta(0).data.forEach((bar, i) => {
      const { name, ink } = chart.data.datasets[0].data[i];
      if (bar.width < 20 || ctx.measureText(printable(name)).width > bar.width - 8) return;
      ctx.fillStyle = colour(ink === "pale" ? "ink" : "card");
      ctx.fillText(printable(name), (bar.x + bar.base) / 2, bar.y);
    });
    ctx.restore();
  },
};

/** `timelines` maps a caption to an inference. Each layer, and each named part, is a floating bar. */
function drawTimelines(timelines) {
  const bars = Object.entries(timelines).flatMap(([y, inference]) => {
    const wait = inference.wait_ns ?? 0;
    const late = (layer) =>
      layer.usual_ns !== null && layer.duration_ns > 1.5 * layer.usual_ns &&
      layer.duration_ns - layer.usual_ns > inference.latency_ns / 20;
    const queue = { y, x: [0, wait], name: "waiting for its turn", ink: "amber", usual_ns: null };
    // Only a part's length is measured. Inputs and planning come first, and resume comes last.
    const { inputs, resume } = inference.overhead_ns ?? {};
    const starts = { inputs: wait, planning: wait + (inputs ?? 0), resume: inference.latency_ns - resume };
    const parts = measuredParts(inference.overhead_ns).filter(([name, ns]) => ns && name in starts).map(([name, ns]) => {
      const part = { name: `(${name})`, duration_ns: ns, usual_ns: inference.usual_overhead_ns[name] };
      return { ...part, y, x: [starts[name], starts[name] + ns], ink: late(part) ? "red" : "violet" };
    });
    return [queue, ...parts, ...inference.layers.map((layer, i) => ({
      ...layer, y,
      x: [wait + layer.start_ns, wait + layer.start_ns + layer.duration_ns],
      ink: late(layer) ? "red" : i % 2 ? "pale" : "blue",
    }))];
  });
  const inks = Object.fromEntries(["amber", "red", "pale", "blue", "violet"].map((ink) => [ink, colour(ink)]));
  const label = ({ raw: { x, usual_ns, calls } }) =>
    duration(x[1] - x[0]) + (calls > 1 ? ` in ${count(calls)} calls` : "") +
    (usual_ns === null ? "" : `, usually ${duration(usual_ns)}`);
  const dataset = {
    data: bars, grouped: false, backgroundColor: bars.map((bar) => inks[bar.ink]),
    borderColor: colour("card"), borderSkipped: false,
    borderWidth: bars.map((bar) => (bar.ink === "red" ? { left: 1 } : 0)),
  };
  draw("timelines", "bar", { labels: Object.keys(timelines), datasets: [dataset] }, {
    indexAxis: "y",
    scales: {
      x: {
        min: 0, suggestedMax: highest(Object.values(timelines).map((t) => t.latency_ns)),
        ticks: { callback: (ns) => trimmed(duration(ns)), maxRotation: 0, maxTicksLimit: 8 },
      },
      y: { grid: { display: false } },
    },
    plugins: {
      legend: { display: false },
      tooltip: { displayColors: false, callbacks: { title: ([at]) => printable(at.raw.name), label } },
    },
  }, [barNames]);
}

/** `layers` all have rates. A capture does not know the hardware's peaks, so the roof is theirs. */
function drawRoofline(layers) {
  const points = layers.map((layer) => ({ x: layer.flops / layer.bytes, y: layer.flops_per_second, layer }));
  const peak = highest(points.map((point) => point.y));
  const bandwidth = highest(layers.map((layer) => layer.bytes_per_second));
  const left = 1 / highest(points.map((point) => 1 / point.x)) / 2;
  const right = highest(points.map((point) => point.x)) * 2;
  const roof = [left, peak / bandwidth, right].map((x) => ({ x, y: Math.min(peak, x * bandwidth) }));
  const inks = ["blue", "amber", "violet", "green"];
  const datasets = [...new Set(layers.map((layer) => layer.backend))].sort().map((backend, i) => {
    const mine = points.filter((point) => point.layer.backend === backend);
    const sizes = mine.map((point) => 3 + 12 * Math.sqrt(point.layer.share));
    const ink = inks[i % inks.length];
    const fill = Chart.helpers.color(colour(ink)).alpha(0.35).rgbString();
    return series(printable(backend), ink, mine, {
      pointRadius: sizes, pointHoverRadius: sizes, borderWidth: 1, backgroundColor: fill,
    });
  });
  datasets.push(series("best seen", "soft", roof, { showLine: true, borderWidth: 1 }));
  const decades = (text) => ({
    type: "logarithmic",
    afterBuildTicks: (axis) => {
      const leading = (tick) => Number(tick.value.toExponential(3).split("e")[0]);
      const wanted = axis.max / axis.min > 300 ? [1] : [1, 2, 5];
      axis.ticks = axis.ticks.filter((tick) => wanted.includes(leading(tick)));
    },
    ticks: { callback: text, maxRotation: 0 },
  });
  const label = ({ raw: { layer, x, y } }) =>
    `${printable(layer.name)}: ${prefixed(y, "FLOP/s")} at ${x.toPrecision(3)} FLOP a byte`;
  draw("roofline", "scatter", { datasets }, {
    scales: {
      x: { ...decades(String), min: left, max: right, title: { display: true, text: "FLOP a byte" } },
      y: { ...decades((rate) => trimmed(prefixed(rate, "FLOP/s"))), suggestedMax: peak * 1.5 },
    },
    plugins: { tooltip: { filter: (at) => at.raw.layer, callbacks: { title: () => "", label } } },
  });
}
