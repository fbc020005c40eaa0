// Arranges a network's rows as a tree of lines: groups, layers, and the parts outside layers.
//
// A line has a `kind`, an `id` for the address, a `label`, and the `rows` whose times it adds up.
// A group also has `children`. A layer that changed backend is one line with a row for each.

const MAX_MODULE_DEPTH = 32;

const groupOf = (id, children, label = id) =>
  ({ kind: "group", id: printable(id), label, children, rows: children.flatMap((child) => child.rows) });

/** The names of the repeated block that a row is in, from long to short: "layers.3" and "3". */
function blockNames({ module = "", block = "" }) {
  const at = block.split(".").findIndex((part) => part.includes("*"));
  const path = module.split(".");
  return at < 0 ? [] : [path.slice(Math.max(at - 1, 0), at + 1).join("."), path[at]];
}

function gathered(items, keyOf) {
  const found = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!found.has(key)) found.set(key, []);
    found.get(key).push(item);
  }
  return [...found];
}

/** A line for each layer, or with `apart` for each of its backends, and then for each part. */
function leaves(network, apart = false) {
  return network.trees(`leaves ${apart}`, () => {
    const depths = new Map();
    const parents = new Set(network.rows.map((row) => row.parent));
    const keyOf = (row) => {
      const { name, backend, part } = network.rows[row];
      return JSON.stringify([name, part, apart && backend]);
    };
    return gathered(network.rows.keys(), keyOf).map(([, rows]) => {
      const row = network.rows[rows[0]];
      const name = row.name ?? "";
      depths.set(name, (depths.get(row.parent) ?? -1) + 1);
      const fallbacks = rows.flatMap((each) => network.rows[each].fallbacks ?? []);
      const kind = row.part ? "part" : "layer";
      const nesting = { depth: depths.get(name), encloses: parents.has(name) };
      return { ...row, ...nesting, kind, id: printable(name), label: name, rows, fallbacks };
    });
  });
}

function matches(network, line, search) {
  line.text ??= line.rows.flatMap((row) => {
    const { name, op, backend, module, block, sources = [] } = network.rows[row];
    return [name, op, backend, module, block, ...sources];
  }).join(" ").toLowerCase();
  return search.toLowerCase().split(/\s+/).every((word) => line.text.includes(word));
}

/** The own layers of a folded module, with those of one operator as a group if others are beside them. */
function repeatsTogether(layers, besideModules) {
  const byOp = gathered(layers, (layer) => layer.op ?? "(unknown op)");
  const repeats = view.blocks !== "apart" && layers[0].block !== layers[0].module;
  if (!repeats || (byOp.length < 2 && !besideModules)) return layers;
  return byOp.flatMap(([op, mine]) => (mine.length > 1 ? [groupOf(`${mine[0].block} ${op}`, mine, op)] : mine));
}

/** The modules below `above` as groups. One that holds only another module is joined with it. */
function moduleGroups(layers, pathOf, depth = 0, above = 0) {
  return gathered(layers, (layer) => pathOf(layer)[depth]).flatMap(([part, mine]) => {
    if (part === undefined || depth === MAX_MODULE_DEPTH) return repeatsTogether(mine, mine.length < layers.length);
    // A group would only repeat a lone layer that has no module, or has its module's name.
    if (mine.length === 1 && [undefined, mine[0].name].includes(mine[0].module)) return mine;
    const path = pathOf(mine[0]);
    if (path[depth + 1] !== undefined && mine.every((layer) => pathOf(layer)[depth + 1] === path[depth + 1])) {
      return moduleGroups(mine, pathOf, depth + 1, above);
    }
    const children = moduleGroups(mine, pathOf, depth + 1, depth + 1);
    const label = path.slice(path[above] === "*" ? Math.max(above - 1, 0) : above, depth + 1).join(".");
    return [groupOf(path.slice(0, depth + 1).join("."), children, label)];
  });
}

/** The root of the tree. `by` is "op", "module", "backend", or anything else for no grouping. */
function treeOf(network, by, search = "") {
  const folded = view.blocks !== "apart";
  return network.trees(JSON.stringify([by, folded, search]), () => {
    const lines = leaves(network, by === "backend").filter((line) => !search || matches(network, line, search));
    let layers = lines.filter((line) => line.kind === "layer");
    if (by === "module") {
      const paths = new Map(layers.map((x) => [x, ((folded ? x.block : x.module) ?? "(no module)").split(".")]));
      layers = moduleGroups(layers, (layer) => paths.get(layer));
    } else if (by === "op" || by === "backend") {
      layers = gathered(layers, (layer) => layer[by] ?? "(unknown op)").map(([name, mine]) => groupOf(name, mine));
    } else if (!search && layers.some((layer) => layer.free)) {
      const views = layers.filter((layer) => layer.free);
      const label = `${counted(views.length, "view")}, each at almost no cost`;
      layers = [...layers.filter((layer) => !layer.free), { ...groupOf("(views)", views, label), free: true }];
    }
    return groupOf("", [...layers, ...lines.filter((line) => line.kind === "part")], network.name);
  });
}

/** The groups from `root` down to the one with this id; empty if there is none. */
function pathTo(root, id) {
  if (!root.children) return [];
  if (root.id === id) return [root];
  for (const child of root.children) {
    const path = pathTo(child, id);
    if (path.length) return [root, ...path];
  }
  return [];
}

/** The layer or the group that the reader has chosen to chart, if any. */
function chartedLine(network) {
  if (view.layer) return leaves(network).find((line) => line.id === view.layer);
  return view.group ? pathTo(treeOf(network, view.by, view.search), view.group).at(-1) : undefined;
}

const charting = (line) => ({ layer: line.children ? "" : line.id, group: line.children ? line.id : "" });
const isCharted = (line) => line.id !== "" && line.id === (line.children ? view.group : view.layer);
