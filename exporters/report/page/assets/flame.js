// The flame graph of the module tree, from the top down. Of two ranges, it shows what changed.

const FRAME_PIXELS = 24;
const MIN_FRAME_PIXELS = 1.5;
const CHARACTER_PIXELS = 7;

/**
 * Appends the frames of `line` and of all inside it, between `left` and `left + width` in pixels.
 * `sizeOf` gives a line's size. Lines that would be too thin to see share one frame.
 */
function layOut(frames, line, sizeOf, { left, width, depth, ...more }) {
  frames.push({ line, left, width, depth, ...more });
  const scale = width / sizeOf(line);
  const sized = (line.children ?? []).map((child) => [child, sizeOf(child) * scale]).sort((a, b) => b[1] - a[1]);
  for (const [child, pixels] of sized.filter(([, pixels]) => pixels >= MIN_FRAME_PIXELS)) {
    layOut(frames, child, sizeOf, { ...more, left, width: pixels, depth: depth + 1 });
    left += pixels;
  }
  const thin = sized.filter(([, pixels]) => pixels < MIN_FRAME_PIXELS);
  const pixels = sum(thin.map(([, each]) => each));
  if (pixels >= MIN_FRAME_PIXELS) {
    const rest = groupOf(line.id, thin.map(([child]) => child), `${count(thin.length)} more`);
    frames.push({ ...more, line: rest, left, width: pixels, depth: depth + 1, rest: true });
  }
}

function flameFrames({ network, main, baseline, phases }, width) {
  const hasModules = network.rows.some((row) => row.module);
  const root = treeOf(network, hasModules ? "module" : "op");
  const path = pathTo(root, view.zoom).length ? pathTo(root, view.zoom) : [root];
  const frames = path.slice(0, -1).map((line, depth) => ({ line, left: 0, width, depth, selection: main, above: true }));
  const [zoomed, depth] = [path.at(-1), frames.length];
  if (baseline) {
    const sizeOf = (line) => baseline.typical(line, view.measure) + main.typical(line, view.measure);
    layOut(frames, zoomed, sizeOf, { left: 0, width, depth, selection: main });
    return frames;
  }
  const sides = (phases.length ? phases : [main]).filter((selection) => selection.total(zoomed));
  const scale = width / sum(sides.map((selection) => selection.total(zoomed)));
  let left = 0;
  for (const selection of sides) {
    const place = { left, width: selection.total(zoomed) * scale, depth, selection };
    const line = phases.length ? { ...zoomed, label: `${selection.phase}${depth ? `: ${zoomed.label}` : ""}` } : zoomed;
    layOut(frames, line, (each) => selection.total(each) ?? 0, place);
    left += place.width;
  }
  return frames;
}

function frameText({ line, selection, rest }, baseline) {
  const name = rest || !line.id ? line.label : line.id;
  if (baseline) {
    const [before, after] = [baseline, selection].map((side) => side.typical(line, view.measure));
    return `${name}: ${duration(before)} in A, ${duration(after)} in B (${signed(after - before)}, ${growth(before, after)})`;
  }
  const each = `${duration(selection.typical(line, "mean"))} ${selection.phase ? `a ${selection.phase}` : "an inference"}`;
  return `${name}: ${each}, ${percent(selection.share(line))}`;
}

/** A frame's ink, and how strongly it is mixed into the background. */
function frameTint({ line, selection, above }, { baseline, blamed }) {
  if (baseline) {
    const [before, after] = [baseline, selection].map((side) => side.typical(line, view.measure));
    const change = (after - before) / Math.max(before, after, 1);
    return Math.abs(change) < 0.03 ? ["soft", 0.14] : [change > 0 ? "red" : "green", 0.14 + 0.5 * Math.abs(change)];
  }
  if (above || line.kind === "part") return ["soft", 0.2];
  if (line.children) return [PHASE_INKS[selection.phase], 0.36];
  return blamed.has(line.id) ? ["red", 0.55] : [line.fallbacks.length ? "amber" : PHASE_INKS[selection.phase], 0.2];
}

/** As much of a frame's name as it has room for, and then its share or its change. */
function frameLabel({ line, selection, width, above }, baseline) {
  const room = Math.floor((width - 8) / CHARACTER_PIXELS);
  const label = printable(line.label);
  const change = () => signed(selection.typical(line, view.measure) - baseline.typical(line, view.measure));
  if (room > label.length + 9 && !above && (line.id || baseline)) {
    return [label, element("small", {}, baseline ? change() : percent(selection.share(line)))];
  }
  if (line.children) return room < Math.min(label.length, 4) ? [] : [label];
  const repeated = view.blocks !== "apart" && line.block !== line.module;
  const names = [label, ...(repeated ? blockNames(line) : line.module === line.name ? label.split(".").slice(-1) : [])];
  return [names.find((name) => name.length <= room) ?? (room < 9 ? "" : tail(label, room))];
}

function renderFlame(scope) {
  const flame = byId("flame");
  byId("flame-card").hidden = false;
  const width = flame.clientWidth;
  const frames = flameFrames(scope, width);
  byId("flame-card").hidden = !frames.some(({ line }) => line.kind === "layer" || line.id);
  byId("flame-title").textContent = scope.baseline ? "What changed from A to B" : "Where the time goes";
  byId("fold").checked = view.blocks !== "apart";
  byId("fold").parentElement.hidden = scope.network.rows.every((row) => row.block === row.module);
  const hint = scope.baseline ? "Red is slower in B, and green is faster. A frame's width is its time in both."
    : "Choose a module to zoom in, a frame above it to zoom out, or a layer to chart it." +
      (byId("fold").checked && !byId("fold").parentElement.hidden ? " A number is that of a layer's block." : "");
  const tints = memo();
  flame.style.height = `${(highest(frames.map(({ depth }) => depth)) + 1) * FRAME_PIXELS}px`;
  flame.replaceChildren(...frames.map((frame, i) => {
    const { line, selection, rest } = frame;
    const text = printable(frameText(frame, scope.baseline));
    const phase = scope.phases.length ? selection.phase : view.phase;
    const open = () => (line.children ? choose({ zoom: line.id, phase }) : chart(line));
    const node = button(`frame ${line.kind} ${line.id} ${Boolean(rest)} ${selection.phase}`, open, {
      ariaLabel: text, tabIndex: i ? -1 : 0, frame, className: isCharted(line) ? "chosen" : "",
      onfocus: () => say("flame-note", text), onpointerenter: () => say("flame-note", text),
    }, ...frameLabel(frame, scope.baseline));
    const tint = frameTint(frame, scope);
    Object.assign(node.style, {
      left: `${(100 * frame.left) / width}%`, width: `${(100 * frame.width) / width}%`,
      top: `${frame.depth * FRAME_PIXELS}px`, backgroundColor: tints(String(tint), () => faint(...tint)),
    });
    return node;
  }));
  flame.onpointerleave = () => say("flame-note", hint);
  say("flame-note", hint);
}

/** Arrow keys move between frames, and Escape zooms out. */
function moveInFlame(event) {
  const from = event.target.frame;
  const nodes = [...byId("flame").children];
  const level = (step) => nodes.filter(({ frame }) => frame.depth === from.depth + step);
  const inside = ({ left, width }, x) => x >= left - 0.01 && x < left + width - 0.01;
  const moves = {
    ArrowLeft: () => level(0).findLast(({ frame }) => frame.left < from.left),
    ArrowRight: () => level(0).find(({ frame }) => frame.left > from.left),
    ArrowUp: () => level(-1).find(({ frame }) => inside(frame, from.left)),
    ArrowDown: () => level(1).find(({ frame }) => inside(from, frame.left)),
    Escape: () => choose({ zoom: "" }),
  };
  if (!(event.key in moves) || event.altKey) return;
  event.preventDefault();
  moves[event.key]()?.focus();
}
