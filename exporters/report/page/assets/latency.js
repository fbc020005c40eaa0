// Latency over time, with the findings' onsets, and the ranges that the reader drags or types.

const LATENCY_WINDOWS = 48;
const LABEL_GAP_PIXELS = 12;
const MIN_DRAG_PIXELS = 4;

/** While the pointer is down on the chart: {choice, from, to}, with the two in pixels. */
let dragging = null;

/** Shades the chosen ranges, and the one that is being dragged. */
const rangeBands = {
  id: "bands",
  beforeDatasetsDraw({ ctx, chartArea: area, scales }, _, { range, baseline }) {
    const pixels = (ends) => ends && [ends[0] - 0.5, ends[1] + 0.5].map((n) => scales.x.getPixelForValue(n));
    const bands = { baseline: pixels(baseline), range: pixels(range) };
    if (dragging) bands[dragging.choice] = [dragging.from, dragging.to].sort((a, b) => a - b);
    ctx.save();
    ctx.font = `600 12px ${Chart.defaults.font.family}`;
    for (const [choice, ends] of Object.entries(bands).filter(([, ends]) => ends)) {
      const [left, right] = ends.map((x) => Math.min(Math.max(x, area.left), area.right));
      const [ink, letter] = choice === "range" ? ["blue", "B"] : ["green", "A"];
      ctx.fillStyle = faint(ink, 0.13);
      ctx.fillRect(left, area.top, right - left, area.height);
      ctx.fillStyle = colour(ink);
      if (bands.baseline && right - left > 16) ctx.fillText(letter, left + 5, area.top + 15);
    }
    ctx.restore();
  },
};

/**
 * Labels `marks`, which are {x, number, cause} from the left. Those that would overprint share a
 * label, and a label has only their numbers if the causes do not fit.
 */
function onsetLabels(marks, widthOf, right) {
  const numbers = (cluster) => cluster.map(({ number }) => number).join(", ");
  const clusters = [];
  for (const mark of marks) {
    const last = clusters.at(-1);
    if (last && mark.x < last[0].x + widthOf(numbers(last)) + LABEL_GAP_PIXELS) last.push(mark);
    else clusters.push([mark]);
  }
  let left = 0;
  return clusters.map((cluster, i) => {
    const named = cluster.map(({ number, cause }) => `${number} ${cause}`).join(", ");
    const limit = clusters[i + 1] ? clusters[i + 1][0].x - LABEL_GAP_PIXELS : right;
    const startOf = (text) => Math.min(cluster[0].x, limit - widthOf(text));
    const text = startOf(named) >= left ? named : numbers(cluster);
    left = startOf(text) + widthOf(text) + LABEL_GAP_PIXELS;
    return { x: startOf(text), text };
  });
}

/** Marks where each finding began, with the number that its card has. */
const onsetMarks = {
  id: "onsets",
  afterDatasetsDraw(chart, _, { findings }) {
    const { ctx, chartArea: area, scales } = chart;
    const marks = findings
      .filter(({ at }) => at >= scales.x.min && at <= scales.x.max)
      .map((finding) => ({ ...finding, x: scales.x.getPixelForValue(finding.at) }))
      .sort((a, b) => a.x - b.x);
    ctx.save();
    ctx.strokeStyle = ctx.fillStyle = colour("red");
    ctx.font = `600 12px ${Chart.defaults.font.family}`;
    ctx.setLineDash([4, 3]);
    for (const { x } of marks) ctx.stroke(new Path2D(`M${x} ${area.top}V${area.bottom}`));
    chart.onsetLabels = onsetLabels(marks, (text) => ctx.measureText(text).width, chart.width);
    for (const { x, text } of chart.onsetLabels) ctx.fillText(text, x - 4, area.top - 5);
    ctx.restore();
  },
};

/** The median and the 90th percentile of each window; and of a whole history, its exact means. */
function latencyDatasets(selection, line, named) {
  const { series, indices } = line ? selection : selection.whole;
  const times = line ? selection.times(line) : selection.whole.column(series.duration_ns);
  const windows = windowsOf(times.length, LATENCY_WINDOWS);
  const points = (valueOf) => windows.map(([start, end]) => {
    const [first, last] = [start, end - 1].map((n) => series.position[indices[n]]);
    return { x: (first + last) / 2, y: valueOf(start, end), first, last, unixMs: series.unix_ms[indices[start]] };
  });
  const level = (fraction) => points((...window) => quantiles(times.subarray(...window), fraction)[0]);
  const mean = (totals) => points((...window) => sum(totals.slice(...window)) / sum(series.count.slice(...window)));
  const dots = { pointRadius: windows.length < 12 ? 3 : 0, usual: true };
  if (named) return [dataset(`${selection.phase} median`, PHASE_INKS[selection.phase], level(0.5), dots)];
  const datasets = [dataset("median", "blue", level(0.5), dots), dataset("90th percentile", "pale", level(0.9))];
  if (line || selection.shape || selection.phase) return datasets;
  // Rare stalls show in the mean alone, which covers every inference, sampled or not.
  datasets.push(dataset("mean", "soft", mean(series.busy_ns), { borderWidth: 1 }));
  const waits = mean(series.waited_ns);
  const notable = highest(waits.map(({ y }) => y)) > highest(datasets[0].data.map(({ y }) => y)) / 100;
  return notable ? [...datasets, dataset("mean wait", "amber", waits, dots)] : datasets;
}

function renderLatency({ network, main, baseline, phases, findings }) {
  const { whole: series, extent } = network;
  const line = chartedLine(network);
  byId("latency-card").hidden = !series.position.length;
  byId("whole").hidden = !line;
  byId("latency-title").replaceChildren(line ? breakable(line.id) : "Latency", " over time");
  const backends = line?.kind === "layer" ? select(network, {}).backends(line) : [];
  if (backends.length > 1) byId("latency-title").append(element("small", {}, ` ${backends.join(" → ")}`));
  renderRangeInputs(main.range, baseline?.range, extent);

  const datasets = (phases.length ? phases : [main]).flatMap(({ shape, phase }) =>
    latencyDatasets(select(network, { shape, phase }), line, phases.length > 0));
  const values = (some) => some.flatMap(({ data }) => data.map(({ y }) => y));
  const usual = datasets.flatMap((each) => (each.usual ? values([each]) : median(values([each]).map((y) => y ?? NaN))));
  const timeOf = (n) => series.unix_ms[Math.max(series.position.findLastIndex((at) => at <= n), 0)];
  const tick = (n) => (series.dated ? [`#${count(n)}`, clock(timeOf(n))] : `#${count(n)}`);
  const title = ([{ raw }]) =>
    [`Inferences ${count(raw.first)} to ${count(raw.last)}`, ...(series.dated ? [moment(raw.unixMs)] : [])];
  const onsets = findings.filter((finding) => finding.onset_inference !== null)
    .map((finding) => ({ at: finding.onset_inference, number: finding.number, cause: causeOf(finding) }));
  draw("latency", "line", { datasets }, {
    interaction: { mode: phases.length ? "nearest" : "index", intersect: false },
    layout: { padding: { top: onsets.length ? 18 : 0 } },
    scales: {
      x: {
        type: "linear", min: extent[0], max: Math.max(extent[1], extent[0] + 1), grid: { display: false },
        ticks: {
          callback: tick, precision: 0, maxRotation: 0, maxTicksLimit: 8, autoSkipPadding: 24, includeBounds: false,
        },
      },
      y: timeAxis(usual, values(datasets), phases.length > 1),
    },
    plugins: {
      bands: { range: main.range, baseline: baseline?.range ?? null },
      onsets: { findings: onsets },
      tooltip: { callbacks: { title, label: (at) => `${at.dataset.label}: ${duration(at.raw.y)}` } },
    },
  }, [rangeBands, onsetMarks]);
}

function renderRangeInputs(range, baseline, extent) {
  byId("baseline").hidden = !baseline;
  byId("range-name").textContent = baseline ? "B" : "Inferences";
  byId("compare").hidden = Boolean(baseline);
  byId("clear").hidden = !view.range && !view.baseline;
  byId("compare").onclick = () => {
    const [first, last] = range?.[0] > extent[0] ? range : [Math.ceil(sum(range ?? extent) / 2), (range ?? extent)[1]];
    const before = [Math.max(2 * first - last - 1, extent[0]), Math.max(first - 1, 0)];
    choose({ range: rangeText([first, last]), baseline: rangeText(before) });
    byId("baseline").querySelector("input").focus();
  };
  for (const [choice, ends] of Object.entries({ range, baseline })) {
    const inputs = [...byId(choice).querySelectorAll("input")];
    inputs.forEach((input, end) => {
      input.placeholder = extent[end];
      if (!input.dataset.typing) input.value = ends?.[end] ?? "";
      input.oninput = () => (input.dataset.typing = "yes");
      input.onblur = () => delete input.dataset.typing;
      input.onchange = () => {
        delete input.dataset.typing;
        const typed = inputs.map((each, i) => Math.max(each.value === "" ? extent[i] : each.valueAsNumber, 0));
        // An end that is typed past the other takes that one along.
        if (typed[0] > typed[1]) typed[1 - end] = typed[end];
        choose({ [choice]: rangeText(typed), inference: "" });
      };
    });
  }
}

function listenForDrags(canvas) {
  const redraw = () => Chart.getChart(canvas).draw();
  canvas.onpointerdown = ({ button, shiftKey, offsetX, pointerId }) => {
    if (button) return;
    dragging = { choice: shiftKey ? "baseline" : "range", from: offsetX, to: offsetX };
    canvas.setPointerCapture(pointerId);
  };
  canvas.onpointermove = ({ offsetX }) => {
    if (!dragging) return;
    dragging.to = offsetX;
    redraw();
  };
  canvas.onpointercancel = () => {
    dragging = null;
    redraw();
  };
  canvas.onpointerup = () => {
    if (!dragging) return;
    const { choice, from, to } = dragging;
    const axis = Chart.getChart(canvas).scales.x;
    const ends = [from, to].map((x) => Math.min(Math.max(axis.getValueForPixel(x), axis.min), axis.max));
    dragging = null;
    if (Math.abs(to - from) < MIN_DRAG_PIXELS) redraw();
    else choose({ [choice]: rangeText(ends.sort((a, b) => a - b)), inference: "" });
  };
}
