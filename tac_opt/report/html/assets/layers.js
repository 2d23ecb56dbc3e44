// Draws a directed graph from top to bottom in layers, after Sugiyama.
//
// A box has a `width` and a `height`, and may be held on the "top" or "bottom" `side`. A link runs
// `from` a box `to` a later one. It may meet each off centre, and may carry a `label`, a box too.
// A layer's slots are its boxes, its labels, and the lanes in which long links pass through it.

const SWEEPS = 5; // odd, to end downwards
const LEAST_GAP = 28;
const LABEL_GAP = 20;
const MOST_GAP = 140;

// Gives each box and label its centre and each link its `points`, and returns the size of it all.
function arrange(boxes, links) {
  rank(boxes, links);
  const layers = fillLayers(boxes, links);
  reduceCrossings(layers);
  align(layers);
  const labels = new Set(links.map((link) => link.label));
  for (const layer of layers) straightenLabels(layer, labels);
  const slots = new Set(layers.flatMap((layer) => layer.slots));
  const { left, right } = extent([...slots].map((slot) => [slot, slot.x]));
  for (const slot of slots) slot.x -= left;
  const height = stack(layers);
  for (const link of links) link.points = course(link, layers);
  return { width: right - left, height };
}

function rank(boxes, links) {
  const into = grouped(links, (link) => link.to);
  const outOf = grouped(links, (link) => link.from);
  for (const box of boxes) {
    const sources = (into.get(box) ?? []).map(({ from }) => from.rank);
    box.rank = box.side === "top" ? 0 : 1 + Math.max(0, ...sources);
  }
  // A box sinks to its readers unless that stretches more links than it shortens.
  const free = boxes.filter((box) => !box.side);
  for (const box of [...free].reverse()) {
    const readers = (outOf.get(box) ?? []).filter(({ to }) => !to.side);
    if (readers.length >= Math.max(1, into.get(box)?.length ?? 0)) {
      box.rank = Math.min(...readers.map(({ to }) => to.rank)) - 1;
    }
  }
  const bottom = 1 + Math.max(...free.map((box) => box.rank));
  for (const box of boxes) if (box.side === "bottom") box.rank = bottom;
}

// Labels get layers of their own, just above the boxes that their links reach.
function fillLayers(boxes, links) {
  const layers = [];
  const addLayer = (slots, gap) => {
    for (const slot of slots) slot.first = slot.last = layers.length;
    layers.push({ slots, gap, above: new Map(), below: new Map() });
  };
  const ranks = grouped(boxes, (box) => box.rank);
  const labelled = grouped(links.filter((link) => link.label), (link) => link.to.rank);
  for (const number of [...ranks.keys()].sort((a, b) => a - b)) {
    const labels = labelled.get(number)?.map((link) => link.label);
    if (labels) addLayer(labels, LEAST_GAP / 2);
    addLayer(ranks.get(number), labels ? LABEL_GAP : LEAST_GAP);
  }
  for (const lane of addLanes(links)) {
    for (const layer of layers.slice(lane.first, lane.last + 1)) layer.slots.push(lane);
  }
  for (const { stops } of links) {
    for (const [upper, lower] of pairs(stops)) {
      tie(layers[upper.last].below, upper, lower);
      tie(layers[lower.first].above, lower, upper);
    }
  }
  return layers;
}

// Gives each link its `stops`. Long links that start or end together share one lane.
function addLanes(links) {
  const stop = (slot, offset = 0) => ({ slot, offset, first: slot.first, last: slot.last });
  for (const link of links) {
    const label = link.label ? [stop(link.label)] : [];
    link.stops = [stop(link.from, link.fromOffset), ...label, stop(link.to, link.toOffset)];
  }
  const long = links.filter(({ stops }) => stops[1].first - stops[0].last > 1);
  const bundlesAt = (end) => {
    const bySlot = grouped(long, ({ stops }) => stops[end].slot);
    const bundles = [...bySlot.values()].flatMap((sharing) => [
      ...grouped(sharing, ({ stops }) => stops[end].offset).values(),
    ]);
    return new Map(bundles.flatMap((bundle) => bundle.map((link) => [link, bundle])));
  };
  const [starts, ends] = [bundlesAt(0), bundlesAt(1)];
  const larger = (link) => (ends.get(link).length > starts.get(link).length ? ends : starts);
  return [...grouped(long, (link) => larger(link).get(link)).values()].map((bundle) => {
    const lane = { width: 0, height: 0, first: Infinity, last: 0 };
    for (const { stops } of bundle) {
      const [first, last] = [stops[0].last + 1, stops[1].first - 1];
      [lane.first, lane.last] = [Math.min(lane.first, first), Math.max(lane.last, last)];
      stops.splice(1, 0, { slot: lane, offset: 0, first, last });
    }
    return lane;
  });
}

function tie(ties, stop, other) {
  const known = lookUp(ties, stop.slot, () => []);
  if (known.some((each) => each.other === other.slot && each.otherOffset === other.offset)) return;
  known.push({ offset: stop.offset, other: other.slot, otherOffset: other.offset });
}

// Sorts each layer by where its slots' ties lead. A lane follows itself, so lanes never cross.
function reduceCrossings(layers) {
  for (const sweep of range(0, SWEEPS)) {
    const [side, order] = sweep % 2 ? ["below", [...layers].reverse()] : ["above", layers];
    for (const [previous, layer] of pairs(order)) {
      const places = positions(previous.slots);
      const place = ({ other, otherOffset }) => places.get(other) + otherOffset / (other.width + 1);
      const keys = new Map();
      for (const slot of layer.slots) {
        if (places.has(slot)) keys.set(slot, places.get(slot));
        else if (layer[side].has(slot)) keys.set(slot, mean(layer[side].get(slot).map(place)));
      }
      const sorted = [...keys.keys()].sort((a, b) => keys.get(a) - keys.get(b)).values();
      layer.slots = layer.slots.map((slot) => (keys.has(slot) ? sorted.next().value : slot));
    }
  }
}

// A box lines up with only one of its links. The others' labels slide to where they meet it.
function straightenLabels({ slots, above, below }, labels) {
  const order = range(0, slots.length).filter((n) => labels.has(slots[n]));
  for (const n of [...order, ...[...order].reverse()]) {
    const [left, label, right] = [slots[n - 1], slots[n], slots[n + 1]];
    const end = [...below.get(label), ...above.get(label)].find(({ otherOffset }) => otherOffset);
    if (!end) continue;
    const least = left ? left.x + separation(left, label) : -Infinity;
    const most = right ? right.x - separation(label, right) : Infinity;
    label.x = Math.max(least, Math.min(most, end.other.x + end.otherOffset));
  }
}

// A gap grows with the sideways reach of its links, which would otherwise blur into one line.
function stack(layers) {
  let y = 0;
  for (const layer of layers) {
    let reach = 0;
    for (const [slot, ties] of layer.above) {
      for (const { offset, other, otherOffset } of ties) {
        reach = Math.max(reach, Math.abs(slot.x + offset - other.x - otherOffset));
      }
    }
    if (layer !== layers[0]) y += Math.min(MOST_GAP, layer.gap + reach / 12);
    layer.top = y;
    for (const slot of layer.slots) {
      slot.y = layer.top + slot.height / 2;
      y = Math.max(y, layer.top + slot.height);
    }
    layer.bottom = y;
  }
  return y;
}

// A link runs straight down through a layer, and bends only in the gaps.
function course({ from, stops }, layers) {
  const points = stops.flatMap(({ slot, offset, first, last }) =>
    [layers[first].top, layers[last].bottom].map((y) => ({ x: slot.x + offset, y })),
  );
  if (!from.side) points[0].y += from.height;
  return points.slice(0, -1);
}
