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
      const { name, ink } = chart.data.datasets[0].data[i];
      const room = Math.floor((bar.width - 6) / 6.2);
      if (room < Math.min(name.length, 6)) return;
      ctx.fillStyle = colour(ink === "pale" ? "ink" : "card");
      ctx.fillText(tail(name, room), (bar.x + bar.base) / 2, bar.y, bar.width - 4);
    });
    ctx.restore();
  },
};

/** An inference's spans with their names. The longer ones have their layer's median among `peers`. */
function judgedSpans(inference, peers, network) {
  const spans = inference.spans();
  const lines = new Map(leaves(network).flatMap((line) => line.rows.map((row) => [row, line])));
  const judged = new Set(spans.toSorted((a, b) => b.ns - a.ns).slice(0, MAX_BARS));
  return spans.map((span) => {
    const { id, part, rows } = lines.get(span.row);
    const timeIn = (i) => rows.map((row) => FIGURES[network.series.times(row)[i]]).find((ns) => ns >= 0);
    const usual = judged.has(span) ? median(peers.map(timeIn)) : null;
    const late = usual !== null && span.ns > 1.5 * usual && span.ns - usual > inference.latency_ns / 20;
    return { ...span, name: id, part, usual, late };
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
  const longestNs = highest(Object.values(lanes).map(({ inference }) => inference.latency_ns));
  const bars = Object.entries(lanes).flatMap(([y, lane]) => barsOf(y, lane, longestNs));
  const inks = Object.fromEntries(["amber", "red", "pale", "blue", "violet"].map((ink) => [ink, colour(ink)]));
  const label = ({ raw: { x, usual, calls } }) => duration(x[1] - x[0]) +
    (calls > 1 ? ` in ${count(calls)} calls` : "") + (usual === null ? "" : `, usually ${duration(usual)}`);
  const data = {
    data: bars, grouped: false, backgroundColor: bars.map(({ ink }) => inks[ink]),
    borderColor: colour("card"), borderSkipped: false,
    borderWidth: bars.map(({ ink }) => (ink === "red" ? { left: 1 } : 0)),
  };
  draw("timelines", "bar", { labels: Object.keys(lanes), datasets: [data] }, {
    indexAxis: "y",
    scales: {
      x: {
        min: 0, suggestedMax: longestNs,
        ticks: { callback: (ns) => trimmed(duration(ns)), maxRotation: 0, maxTicksLimit: 8 },
      },
      y: { grid: { display: false } },
    },
    plugins: { tooltip: { displayColors: false, callbacks: { title: ([at]) => at.raw.name, label } } },
  }, [barNames]);
}

function failureText({ type, layer, reason }) {
  return `${type}${layer ? ` in ${layer}` : ""}${reason ? `: ${reason.replace(/\.$/, "")}` : ""}`;
}

function inferenceSentences({ inference, spans }, typical) {
  const { position, latency_ns: latency, facts, error, shape, phase } = inference;
  const others = Object.entries(facts).filter(([name, value]) => value && !FACTS_SHOWN_ELSEWHERE.includes(name))
    .map(([name, value]) => (name.endsWith("_ns") ? `${name.slice(0, -3)} ${duration(value)}` : `${name} ${count(value)}`));
  return [
    `Inference ${count(position)}${phase ? `, a ${phase},` : ""} took ${duration(latency)}` +
      (typical ? `, against ${duration(typical.latency_ns)} for inference ${count(typical.position)}.` : "."),
    error && `It failed with ${failureText({ type: error, layer: inference.failed_in, reason: inference.reason })}.`,
    inference.warm_up && "It was warm-up.",
    "cpu_ns" in facts && `It had ${duration(facts.cpu_ns)} of CPU time.`,
    spans.every((span) => span.part) && "Its layers were not timed.",
    facts.sampled && "It was sampled: timing its layers may have slowed it.",
    shape && `Its input was ${shape}.`,
    typical && typical.shape !== shape && `The typical one's was ${typical.shape}.`,
    others.length && `Facts: ${others.join(", ")}.`,
    inference.trace_id ? `Trace ${inference.trace_id}.` : "Its layers' starts were not kept, so they are drawn end to end.",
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
}
