// Lays out each open group by itself, and then the subgraph with each frame as one large box.
// Boxes never overlap, so neither do frames, and no other group's op or edge lies in one.

const FRAME_PADDING = 14;

// Positions the nodes, and the frames with their headers. Returns the links that draw the edges.
function layOut({ nodes, frames, edges }, labelFor) {
  if (!nodes.length) return [];
  const outside = { boxes: [...new Set(nodes.map((node) => node.frame ?? node))], links: new Map() };
  for (const frame of frames) {
    Object.assign(frame, { entries: new Map(), exits: new Map(), links: new Map() });
  }
  const places = positions(nodes);
  for (const edge of edges) splitAtFrames(edge, places, outside);
  const linksOf = ({ links }) => [...links.values()];
  for (const link of [outside, ...frames].flatMap(linksOf)) {
    if (link.isLabelled) link.label = labelFor(link.edges);
  }

  const members = grouped(nodes, (node) => node.frame);
  for (const frame of frames) {
    // Entries start in the order of their sources, which spares crossings between frames.
    const entries = [...frame.entries.values()].sort((a, b) => a.source.x - b.source.x || 0);
    frame.boxes = [...entries, ...members.get(frame), ...frame.exits.values()];
    fillFrame(frame, linksOf(frame));
  }
  for (const link of linksOf(outside)) {
    link.fromOffset = link.exit && link.exit.x - link.from.width / 2;
    link.toOffset = link.entry && link.entry.x - link.to.width / 2;
  }
  arrange(outside.boxes, linksOf(outside));
  for (const frame of frames) {
    const contents = [frame.header, ...contentsOf(frame, linksOf(frame))];
    translate(contents, frame.x - frame.width / 2, frame.y - frame.height / 2);
  }
  return [outside, ...frames].flatMap(linksOf);
}

// An edge between groups has a link in each open one and a link between them, which meet at gates
// on the frames. Edges that bring the same tensors into a frame share their way there.
function splitAtFrames(edge, places, outside) {
  // An op that was folded away may feed one that runs earlier.
  const isBackward = places.get(edge.from) > places.get(edge.to);
  const [from, to] = isBackward ? [edge.to, edge.from] : [edge.from, edge.to];
  const addLink = (owner, key, link) => {
    lookUp(owner.links, `${key} ${isBackward}`, () => ({ ...link, isBackward, edges: [] })).edges.push(edge);
  };
  if (from.frame && from.frame === to.frame) {
    return addLink(from.frame, `${from.id} ${to.id}`, { from, to, isLabelled: true });
  }
  const gate = (gates, key, side, height) => lookUp(gates, key, () => ({ side, width: 0, height }));
  const cargo = `${from.id} ${isBackward} ${[...edge.tensors]}`;
  const exit = from.frame && gate(from.frame.exits, `${from.id} ${isBackward}`, "bottom", 0);
  const entry = to.frame && gate(to.frame.entries, cargo, "top", to.frame.header.height);
  const [upper, lower] = [from.frame ?? from, to.frame ?? to];
  if (exit) addLink(from.frame, from.id, { from, to: exit });
  if (entry) {
    entry.source = exit ?? from;
    addLink(to.frame, `${cargo} ${to.id}`, { from: entry, to });
  }
  addLink(outside, `${cargo} ${lower.id}`, { from: upper, to: lower, exit, entry, isLabelled: true });
}

// Sizes the frame, and places its contents from its top left corner.
function fillFrame(frame, links) {
  const { header, boxes, entries, exits } = frame;
  const { width, height } = arrange(boxes, links);
  // The header sits on the top border, above the first ops and clear of the edges that enter.
  const [first] = boxes.filter((box) => !box.side).sort((a, b) => a.y - b.y || a.x - b.x);
  const gates = [...entries.values()].map(({ x }) => x - FRAME_PADDING / 2 - header.width);
  const start = Math.min(first.x - first.width / 2, ...gates);
  const [left, right] = [Math.min(0, start), Math.max(width, start + header.width)];
  const top = entries.size ? 0 : header.height + LABEL_GAP;
  translate(contentsOf(frame, links), FRAME_PADDING - left, top);
  [header.x, header.y] = [FRAME_PADDING - left + start + header.width / 2, header.height / 2];
  frame.width = right - left + 2 * FRAME_PADDING;
  frame.height = top + height + (exits.size ? 0 : FRAME_PADDING);
}

function contentsOf({ boxes }, links) {
  return [...boxes, ...links.flatMap(({ points, label }) => (label ? [label, ...points] : points))];
}

function translate(items, dx, dy) {
  for (const item of items) [item.x, item.y] = [item.x + dx, item.y + dy];
}
