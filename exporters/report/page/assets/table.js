// The table of layers or of their groups: sorted, searched, and cut short with a total for the rest.

const LINES_AT_ONCE = 100;
const MAX_INDENTS = 12;
const OPEN_SHARE = 0.1;
const MAX_NODE_NOTES = 5;
const GROUPINGS = [["", "Nothing"], ["module", "Module"], ["op", "Operator"], ["backend", "Backend"]];

const PART_MEANINGS = {
  "(inputs)": "checking, converting and copying them",
  "(planning)": "making plans, and compiling",
  "(resume)": "getting the GIL back",
  "(other)": "the rest of the call",
};

const collator = new Intl.Collator("en", { numeric: true });

/** The groups that the reader has opened or closed, and how many lines of each were asked for. */
const [openGroups, shownLines] = [new Map(), new Map()];
const groupKey = (network, line) => JSON.stringify([network.name, view.by, line.id]);

/** Charts a layer or a group, and brings the chart into view. */
function chart(line) {
  choose(charting(line));
  byId("latency-card").scrollIntoView({ block: "nearest" });
}

/** The address has a column's key, after "-" if that column is reversed. */
function sorting(columns) {
  const column = columns.find(({ key }) => key === view.sort.replace(/^-/, "")) ?? columns[1];
  return { column, ascending: Boolean(column.ascending) !== (view.sort === `-${column.key}`) };
}

function sorted(lines, { column, ascending }) {
  const order = (a, b) => {
    if (a === null || b === null) return (a === null) - (b === null);
    return (typeof a === "string" ? collator.compare(a, b) : a - b) * (ascending ? 1 : -1);
  };
  return lines.map((line) => [column.value(line), line]).sort(([a], [b]) => order(a, b)).map(([, line]) => line);
}

/** Yields what is visible below `group`. At first, a large module that has modules in it is open. */
function* visibleLines(scope, group, sort, depth) {
  const { network, main, baseline } = scope;
  const filtered = main.range || main.shape || baseline;
  const ran = (line) => main.total(line) !== null || (baseline && baseline.total(line) !== null);
  const lines = sorted(group.children.filter((line) => (filtered || line.kind === "part" ? ran(line) : true)), sort);
  const key = groupKey(network, group);
  const most = shownLines.get(key) ?? LINES_AT_ONCE;
  const always = (line) => line.kind === "part" || line.free && line.children || isCharted(line);
  for (const line of lines.filter((line, i) => i < most || always(line))) {
    const large = main.share(line) > OPEN_SHARE && line.children?.some((child) => child.children);
    const open = line.children && (openGroups.get(groupKey(network, line)) ?? Boolean(large));
    yield { line, depth, open };
    if (open) yield* visibleLines(scope, line, sort, depth + 1);
  }
  const rest = lines.slice(most).filter((line) => !always(line));
  const more = () => shownLines.set(key, most + 4 * LINES_AT_ONCE);
  if (rest.length) yield { line: groupOf(`${group.id} rest`, rest, `${count(rest.length)} more`), depth, more };
}

function nameCell(scope, { line, depth, open, more }, nested) {
  const key = `${line.kind} ${line.id}`;
  const redraw = (change) => () => {
    change();
    render();
  };
  const toggle = redraw(() => openGroups.set(groupKey(scope.network, line), !open));
  const title = [line.id, ...(line.sources ?? []).map(printable)].join("\n");
  const size = line.children && !line.free && !more && ` ${counted(line.rows.length, "layer")}`;
  const kind = line.kind === "layer" && [line.op, backendText(line, scope.main, scope.baseline)].filter(Boolean).join(" · ");
  const inside = line.parent && line.parent !== scope.network.name && !nested && !view.by &&
    !line.label.startsWith(line.parent) && `in ${line.parent}`;
  const remark = [line.part && PART_MEANINGS[line.id], line.encloses && "own time", inside].filter(Boolean).join(", ");
  const cell = element("td", {}, element("div", { className: "name" },
    line.children && !more &&
      button(`open ${key}`, toggle, { className: "bare opener", ariaExpanded: open, ariaLabel: `Open ${line.id}` }),
    element("div", {},
      button(key, more ? redraw(more) : () => chart(line), { className: "bare label", title }, breakable(line.label)),
      size && element("small", {}, size),
      remark && element("small", { className: "remark" }, ` ${remark}`),
      kind && element("small", { className: "narrow" }, kind))));
  cell.style.setProperty("--depth", Math.min(depth + (nested ? line.depth ?? 0 : 0), MAX_INDENTS));
  return cell;
}

const cellClass = ({ figure, wide }) => `${figure ? "figure" : ""} ${wide ? "wide" : ""}`;

function headCell(column, sort) {
  const chosen = column === sort.column;
  const reversed = chosen && sort.ascending === Boolean(column.ascending);
  const onclick = () => choose({ sort: `${reversed ? "-" : ""}${column.key}` });
  const ariaSort = !chosen ? null : sort.ascending ? "ascending" : "descending";
  return element("th", { className: cellClass(column), ariaSort },
    button(`sort ${column.key}`, onclick, { className: "bare" }, column.title));
}

/** Says what became of the model's nodes that the search finds, and that have no row of their own. */
function nodeNotes({ rows, omitted = {} }) {
  const text = view.search.trim().toLowerCase();
  const fused = rows.filter((row) => row.sources).map((row) => [`fused into ${row.name}`, row.sources]);
  const notes = [...Object.entries(omitted), ...fused].flatMap(([reason, nodes]) => {
    const found = nodes.filter((node) => node.toLowerCase().includes(text));
    const rest = found.length > 3 ? ` and ${count(found.length - 3)} more` : "";
    return found.length ? [`${found.slice(0, 3).join(", ")}${rest}: ${reason}.`] : [];
  });
  return notes.slice(0, MAX_NODE_NOTES).map((note) => element("li", {}, note));
}

function renderTable(scope) {
  const { network, main, baseline, phases, blamed } = scope;
  offer("choose-by", GROUPINGS, GROUPINGS.some(([by]) => by === view.by) ? view.by : "");
  offer("choose-measure", baseline ? [["", "Medians"], ["mean", "Means"]] : [], view.measure === "mean" ? "mean" : "");
  if (byId("search").value !== view.search) byId("search").value = view.search;

  const columns = columnsOf(scope);
  const sort = sorting(columns);
  const visible = [...visibleLines(scope, treeOf(network, view.by, view.search), sort, 0)];
  const largest = highest(visible.filter(({ more }) => !more).map(({ line }) => columns[1].size(line)));
  // A row's indent below the one inside which it runs means something only in running order.
  const nested = !view.by && sort.column.key === "order" && sort.ascending;
  const table = byId("layers");
  table.classList.toggle("grouped", Boolean(view.by));
  table.tHead.replaceChildren(element("tr", {}, ...columns.map((column) => headCell(column, sort))));
  table.tBodies[0].replaceChildren(...visible.map((shown) => {
    const { line, more } = shown;
    const cells = columns.slice(1).map((column) =>
      element("td", { className: cellClass(column) }, column.cell(column.value(line), line, largest)));
    const kinds = [more || line.free ? "rest" : line.kind, isCharted(line) && "chosen", !line.children && blamed.has(line.id) && "blamed"];
    return element("tr", { className: kinds.filter(Boolean).join(" ") }, nameCell(scope, shown, nested), ...cells);
  }));

  byId("nodes").replaceChildren(...(view.search.trim() ? nodeNotes(network) : []));
  const timed = main.indices.length + (baseline?.indices.length ?? 0);
  say("layers-note",
    !visible.length && view.search && "No layer matches.",
    visible.length && "Choose a name to chart it above. Rows in brackets are the time outside layers.",
    baseline && view.measure !== "mean" && "A group's time is the sum of its layers' medians.",
    phases.length && "A phase's column is the mean time in one of its calls.",
    network.layers_not_timed && `Only whole calls were timed: ${network.layers_not_timed}.`,
    network.whole !== network.series && timed && `These figures come from ${counted(timed, "inference")} whose layers were timed.`,
    !main.exact && !main.indices.length && "No sample of these inferences has layer times.");
}
