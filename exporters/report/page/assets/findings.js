// The findings at the top of the page. Choosing one compares the inferences on both sides of its onset.

const MAX_FINDINGS = 6;
const MIN_SIDE_INFERENCES = 20;

let allFindingsShown = false;

function causeOf({ cause, kind }) {
  const words = {
    layer_slower: "Slower layer", cpu_contention: "CPU contention", gc_pause: "Garbage collection",
    gpu_throttled: "GPU throttled",
  };
  return (words[cause] ?? capitalised(cause.replaceAll("_", " "))) + (kind ? ` (${kind.replaceAll("_", " ")})` : "");
}

/** The ranges before and after an onset. Each stops where another finding begins or ends. */
function rangesAround({ network, onset_inference: onset, ended_inference: ended }, { findings, networks }) {
  const changes = findings.filter((other) => other.network === network)
    .flatMap((other) => [other.onset_inference, other.ended_inference])
    .filter((at) => at !== null && Math.abs(at - onset) >= MIN_SIDE_INFERENCES);
  const latest = Math.max(networks.find(({ name }) => name === network).last_inference + 1, onset + 1);
  const end = Math.min(ended ?? latest, ...changes.filter((at) => at > onset));
  const start = Math.max(0, ...changes.filter((at) => at < onset));
  return { baseline: rangeText([start, Math.max(onset - 1, 0)]), range: rangeText([onset, end - 1]) };
}

function whenText(finding) {
  const { network, onset_inference: onset, onset_unix_ns: at, ended_inference: ended } = finding;
  let since = onset === null ? "" : `, since inference ${count(onset)}`;
  if (ended !== null) since = `, from inference ${count(onset)} to ${count(ended)}`;
  return `${causeOf(finding)} in ${network}${since}${at ? ` (${moment(at / 1e6)})` : ""}`;
}

function card(kind, cost, unit, ...body) {
  const figure = element("div", { className: "cost" }, cost, element("small", {}, unit));
  return element("article", { className: `card finding ${kind}` }, figure, element("div", {}, ...body));
}

function findingCard(finding, data) {
  const { number, delta_ns: ns, onset_inference: onset } = finding;
  const kind = ns <= 0 ? "free" : number ? "change" : "standing";
  const node = card(kind, number ? signed(ns) : duration(ns), "an inference",
    element("p", { className: "summary" }, number ? element("span", { className: "number" }, number) : null, finding.summary),
    element("p", { className: "when" }, whenText(finding)),
    element("ul", {}, ...finding.evidence.map((fact) => element("li", {}, fact))),
    finding.advice ? element("p", { className: "advice" }, ...withCode(finding.advice)) : null);
  if (onset === null && !finding.layer) return node;
  const ranges = onset === null ? {} : rangesAround(finding, data);
  node.append(button(`finding ${finding.summary}`, null, {}, onset === null ? "Chart the layer" : "Compare before and after"));
  node.classList.add("opens");
  node.onclick = ({ target }) => {
    if (!target.closest("button") && !getSelection().isCollapsed) return;
    choose({ ...opening(finding.network), ...ranges, sort: "", layer: printable(finding.layer ?? "") });
    byId("network").scrollIntoView();
  };
  return node;
}

function calmCard({ networks, compares }) {
  const judged = networks.some((network) => (compares ? network.interval_ns : !network.too_few));
  const limits = networks.filter((network) => network.sensitivity?.summary).slice(0, MAX_FINDINGS)
    .map(({ name, sensitivity }) => element("li", {}, `${name}: ${sensitivity.summary}`));
  const summary = (text) => element("p", { className: "summary" }, text);
  if (judged) {
    const text = compares ? "No cause of a slowdown was found in B." : "No slowdown was found.";
    return card("calm", "Steady", "", summary(text), element("ul", {}, ...limits));
  }
  const text = networks.length ? "Too few inferences to tell whether anything changed." : "No inference has been seen.";
  return element("div", { className: "card" }, summary(text));
}

function renderFindings(data) {
  const cards = [...data.findings, ...data.standing].map((finding) => findingCard(finding, data));
  if (!data.findings.length) cards.unshift(calmCard(data));
  if (cards.length > MAX_FINDINGS && !allFindingsShown) {
    const showAll = () => {
      allFindingsShown = true;
      render();
    };
    cards.push(button("all findings", showAll, {}, `Show ${count(cards.splice(MAX_FINDINGS).length)} more`));
  }
  byId("findings").replaceChildren(...cards);
}
