// A slow inference beside a typical one, as timelines and as a list of where its time went.

const MAX_BARS = 250;
const LISTED_SPANS = 5;
const FACTS_SHOWN_ELSEWHERE = ["cpu_ns", "inputs_ns", "planning_ns", "resume_ns", "sampled"];

/** The chosen inference stays on the page even after a collector has let go of it. */
let pinned = null;

/** Names the bars that have room for the end of a name. */
const barNames = {
  id: "names",
  afterDatasetsDraw(chart) {
    const { ctx } = chart;
    ctx.save();
    Object.assign(ctx, { textAlign: "center", textBaseline: "middle", font: `11px ${Chart.defaults.font.family}` });
    chart.getDatasetMeta(0).data.forEach((bar, i) => {
      const { name, ink, joined } = chart.data.datasets[0].data[i];
      const room = Math.floor((bar.width - 6) / 6.2);
      if (room < Math.min(name.length, joined > 1 ? Infinity : 9)) return;
      ctx.fillStyle = colour(ink === "pale" ? "ink" : "card");
      ctx.fillText(tail(name, room), (bar.x + bar.base) / 2, bar.y, bar.width - 4);
    });
    ctx.restore();
  },
};

/** Shades the whole length of each call, so that the time in no bar shows. */
const callTracks = {
  id: "tracks",
  beforeDatasetsDraw(chart) {
    const { ctx, scales, chartArea: { left } } = chart;
    const thickness = chart.getDatasetMeta(0).data[0]?.height;
    ctx.save();
    ctx.fillStyle = faint("soft", 0.2);
    chart.data.latencies.forEach((ns, y) =>
      ctx.fillRect(left, scales.y.getPixelForValue(y) - thickness / 2, scales.x.getPixelForValue(ns) - left, thickness));
    ctx.restore();
  },
};

/** Brackets and names the repeated blocks above each timeline, as most layers are too brief to name. */
const blockBrackets = {
  id: "blocks",
  afterDatasetsDraw(chart) {
    const { ctx, scales } = chart;
    const thickness = chart.getDatasetMeta(0).data[0]?.height;
    ctx.save();
    Object.assign(ctx, { textAlign: "center", font: `11px ${Chart.defaults.font.family}` });
    ctx.fillStyle = ctx.strokeStyle = colour("soft");
    for (const { x, y, names } of chart.data.blocks) {
      const [left, right] = x.map((ns) => scales.x.getPixelForValue(ns));
      const top = scales.y.getPixelForValue(y) - thickness / 2 - 2;
      const name = names.find((each) => ctx.measureText(each).width < right - left - 4);
      if (name === undefined) continue;
      ctx.stroke(new Path2D(`M${left + 1} ${top}v-3H${right - 1}v3`));
      ctx.fillText(name, (left + right) / 2, top - 6);
    }
    ctx.restore();
  },
};

/** Each run of spans that are in one repeated block. */
function blocksOf(y, { spans }) {
  const runs = [];
  for (const { start, ns, blockNames: names } of spans.toSorted((a, b) => a.start - b.start)) {
    if (runs.length && runs.at(-1).names[0] === names[0]) runs.at(-1).x[1] = start + ns;
    else runs.push({ y, names, x: [start, start + ns] });
  }
  return runs.filter(({ names }) => names.length);
}

/** An inference's spans with their names. The longer ones have their layer's median among `peers`. */
function judgedSpans(inference, peers, network) {
  const spans = inference.spans();
  const lines = new Map(leaves(network).flatMap((line) => line.rows.map((row) => [row, line])));
  const judged = new Set(spans.toSorted((a, b) => b.ns - a.ns).slice(0, MAX_BARS));
  return spans.map((span) => {
    const line = lines.get(span.row);
    const { id, part, rows } = line;
    const timeIn = (i) => rows.map((row) => FIGURES[network.series.times(row)[i]]).find((ns) => ns >= 0);
    const usual = judged.has(span) ? median(peers.map(timeIn)) : null;
    const late = usual !== null && span.ns > 1.5 * usual && span.ns - usual > inference.latency_ns / 20;
    return { ...span, name: id, part, usual, late, blockNames: blockNames(line).map(printable) };
  });
}

/** Floating bars. Neighbours that are too brief to see share one. */
function barsOf(y, { inference, spans }, longestNs) {
  const bars = [];
  for (const span of spans) {
    const [last, x] = [bars.at(-1), [span.start, span.start + span.ns]];
    const brief = !span.part && !span.late && span.ns < longestNs / MAX_BARS;
    if (brief && last?.joined && Math.abs(x[0] - last.x[1]) < longestNs / MAX_BARS) {
      Object.assign(last, { x: [last.x[0], x[1]], name: counted(++last.joined, "layer"), usual: null, calls: 1 });
    } else {
      const ink = span.late ? "red" : span.part ? "violet" : bars.length % 2 ? "pale" : "blue";
      bars.push({ ...span, x, y, ink, joined: Number(brief) });
    }
  }
  const wait = inference.facts.wait_ns;
  return wait ? [{ y, x: [0, wait], name: "waiting for its turn", ink: "amber", usual: null }, ...bars] : bars;
}

function drawTimelines(lanes) {
  const latencies = Object.values(lanes).map(({ inference }) => inference.latency_ns);
  const longestNs = highest(latencies);
  const bars = Object.entries(lanes).flatMap(([y, lane]) => barsOf(y, lane, longestNs));
  const inks = Object.fromEntries(["amber", "red", "pale", "blue", "violet"].map((ink) => [ink, colour(ink)]));
  const label = ({ raw: { x, usual, calls } }) => duration(x[1] - x[0]) +
    (calls > 1 ? ` in ${count(calls)} calls` : "") + (usual === null ? "" : `, usually ${duration(usual)}`);
  const data = {
    data: bars, grouped: false, barPercentage: 0.62, backgroundColor: bars.map(({ ink }) => inks[ink]),
    borderColor: colour("card"), borderSkipped: false,
    borderWidth: bars.map(({ ink }) => (ink === "red" ? { left: 1 } : 0)),
  };
  const blocks = Object.values(lanes).flatMap((lane, y) => blocksOf(y, lane));
  draw("timelines", "bar", { labels: Object.keys(lanes), datasets: [data], blocks, latencies }, {
    indexAxis: "y",
    layout: { padding: { top: 4 } },
    scales: {
      x: {
        min: 0, suggestedMax: longestNs,
        ticks: { callback: (ns) => trimmed(duration(ns)), maxRotation: 0, maxTicksLimit: 8 },
      },
      y: { grid: { display: false } },
    },
    plugins: { tooltip: { displayColors: false, callbacks: { title: ([at]) => at.raw.name, label } } },
  }, [callTracks, barNames, blockBrackets]);
}

function failureText({ type, layer, reason }) {
  return `${type}${layer ? ` in ${layer}` : ""}${reason ? `: ${reason.replace(/\.$/, "")}` : ""}`;
}

function inferenceSentences({ inference, spans }, typical) {
  const { position, latency_ns: latency, facts, error, phase } = inference;
  return [
    `Inference ${count(position)}${phase ? `, a ${phase},` : ""} took ${duration(latency)}` +
      (typical ? `, against ${duration(typical.latency_ns)} for inference ${count(typical.position)}.` : "."),
    error && `It failed with ${failureText({ type: error, layer: inference.failed_in, reason: inference.reason })}.`,
    inference.warm_up && "It was warm-up.",
    "cpu_ns" in facts && `It had ${duration(facts.cpu_ns)} of CPU time.`,
    spans.every((span) => span.part) && "Its layers were not timed.",
    facts.sampled && "It was sampled: timing its layers may have slowed it.",
    !inference.trace_id && spans.length && "Its layers' starts were not kept, so they are drawn end to end.",
  ];
}

function inferenceFacts({ shape, facts, trace_id: trace }, typical) {
  const others = Object.entries(facts).filter(([name, value]) => value && !FACTS_SHOWN_ELSEWHERE.includes(name))
    .map(([name, value]) => (name.endsWith("_ns") ? `${name.slice(0, -3)} ${duration(value)}` : `${name} ${count(value)}`));
  return [
    ["Input", shape],
    ["Typical input", typical?.shape !== shape && typical?.shape],
    ["Facts", others.join(", ")],
    ["Trace", trace],
  ];
}

function renderTimelines({ network, main, baseline }) {
  const offered = slowInferences(main);
  const key = JSON.stringify([network.name, view.inference]);
  const asked = /^\d+$/.test(view.inference) ? inferenceAt(main, Number(view.inference)) : undefined;
  const kept = pinned?.key === key && (!asked || (pinned.lane.inference.trace_id && !asked.trace_id)) ? pinned.lane : null;
  const inference = kept?.inference ?? asked ?? offered[0];
  byId("timelines-card").hidden = !inference;
  if (!inference) return;

  const peers = peersOf(inference, baseline ?? main);
  const lane = kept ?? { inference, spans: judgedSpans(inference, peers, network) };
  if (asked) pinned = { key, lane };
  const typical = typicalOf(peers, main);
  const caption = (x) => `#${count(x.position)}: ${duration(x.latency_ns)}${x.error ? ", failed" : x.warm_up ? ", warm-up" : ""}`;
  const listed = offered.some((x) => x.position === inference.position) ? offered : [inference, ...offered];
  offer("choose-inference", listed.map((x) => [x.position, caption(x)]), inference.position);
  drawTimelines({
    ...(typical && { [baseline ? "Typical of A" : "Typical"]: { inference: typical, spans: judgedSpans(typical, [], network) } }),
    [`#${count(inference.position)}`]: lane,
  });

  const longest = lane.spans.toSorted((a, b) => b.late - a.late || b.ns - a.ns).slice(0, LISTED_SPANS);
  byId("longest").replaceChildren(...longest.map(({ name, ns, usual, late }) => element("li", { className: late ? "late" : "" },
    button(`longest ${name}`, () => chart({ id: name }), { className: "bare" }, breakable(name)),
    element("span", {}, duration(ns), element("small", {}, usual === null ? "" : ` usually ${duration(usual)}`)))));
  const missing = view.inference && !asked && !kept && `Inference ${view.inference} was not kept.`;
  say("timelines-note", missing, ...inferenceSentences(lane, typical));
  describe(byId("inference-facts"), inferenceFacts(inference, typical));
}
