// Positions sized nodes and edges with dagre.

// Dagre's time grows with the number of ranks that edges cross, so the longest may go unrouted.
const MAX_ROUTED_SPAN = 1200;

function layOut({ nodes, frames, edges }) {
  const byName = new Map(nodes.map((node) => [node.v, node]));
  const routed = shortestEdges(nodes, edges);
  if (nodes.length) {
    dagre.layout([...frames, ...nodes], routed, { nodesep: 18, edgesep: 14, ranksep: 34 }, {});
  }
  for (const edge of edges.filter((edge) => !edge.points)) {
    const [from, to] = [byName.get(edge.v), byName.get(edge.w)];
    const [start, end] = [from.y + from.height / 2, to.y - to.height / 2];
    edge.unrouted = true;
    edge.points = [{ x: from.x, y: start }, { x: to.x, y: end }];
    [edge.x, edge.y] = [(from.x + to.x) / 2, (start + end) / 2];
  }
}

function shortestEdges(nodes, edges) {
  const position = new Map(nodes.map((node, n) => [node.v, n]));
  const depth = new Map(nodes.map((node) => [node.v, 0]));
  for (const { v, w } of [...edges].sort((a, b) => position.get(a.v) - position.get(b.v))) {
    if (position.get(v) < position.get(w)) depth.set(w, Math.max(depth.get(w), depth.get(v) + 1));
  }
  const span = ({ v, w }) => Math.max(1, Math.abs(depth.get(w) - depth.get(v)));
  let spent = 0;
  return [...edges]
    .sort((a, b) => span(a) - span(b))
    .filter((edge) => (spent += span(edge)) <= MAX_ROUTED_SPAN);
}

// Rounds off the corners of dagre's polyline.
function curve(points) {
  const at = ({ x, y }) => `${x},${y}`;
  const bends = points.slice(1, -1).map((point, n) => {
    const next = points[n + 2];
    const halfway = { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 };
    return `Q${at(point)} ${at(halfway)}`;
  });
  return `M${at(points[0])}${bends.join("")}L${at(points.at(-1))}`;
}

function arrowhead(points) {
  const [from, tip] = points.slice(-2);
  const angle = Math.atan2(tip.y - from.y, tip.x - from.x);
  const barb = (turn) => `${tip.x - 8 * Math.cos(angle + turn)},${tip.y - 8 * Math.sin(angle + turn)}`;
  return `M${tip.x},${tip.y}L${barb(0.45)}L${barb(-0.45)}Z`;
}
