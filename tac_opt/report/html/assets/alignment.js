// Gives the ordered slots of each layer their x, by the method of Brandes and Köpf: straight
// columns are formed and packed towards each of the four corners, and the results are averaged.

const BOX_SPACING = 18;
const LANE_SPACING = 12;

// The least distance between the centres of two neighbours.
function separation(left, right) {
  return (left.width + right.width) / 2 + (left.width || right.width ? BOX_SPACING : LANE_SPACING);
}

function align(layers) {
  const drafts = ["above", "below"].flatMap((side) =>
    [1, -1].map((sign) => draftAlignment(layers, side, sign)),
  );
  const narrowest = drafts.reduce((a, b) => (b.right - b.left < a.right - a.left ? b : a));
  for (const slot of narrowest.xs.keys()) {
    const xs = drafts.map((draft) => {
      const edge = draft.sign > 0 ? "left" : "right";
      return draft.xs.get(slot) + narrowest[edge] - draft[edge];
    });
    slot.x = mean(xs.sort((a, b) => a - b).slice(1, 3));
  }
}

function extent(xs) {
  let [left, right] = [Infinity, -Infinity];
  for (const [{ width }, x] of xs) {
    [left, right] = [Math.min(left, x - width / 2), Math.max(right, x + width / 2)];
  }
  return { left, right };
}

// Each slot follows its ties on `side`. A `sign` of -1 does the work in a mirror.
function draftAlignment(layers, side, sign) {
  const rows = layers.map((layer) => ({
    slots: sign > 0 ? layer.slots : [...layer.slots].reverse(),
    ties: layer[side],
  }));
  const seats = formColumns(side === "above" ? rows : rows.reverse(), sign);
  packColumns(rows, seats);
  const xs = new Map([...seats].map(([slot, { column, shift }]) => [slot, sign * (column.x + shift)]));
  return { sign, xs, ...extent(xs) };
}

// Seats each slot in the column of its median tie, unless that crosses a lane or another column.
function formColumns(rows, sign) {
  const seats = new Map();
  let places = new Map();
  for (const { slots, ties } of rows) {
    const lanes = slots.filter((slot) => places.has(slot)).values();
    let [nextLane, taken] = [lanes.next().value, -1];
    for (const slot of slots) {
      if (slot === nextLane) {
        [nextLane, taken] = [lanes.next().value, places.get(slot)];
        continue;
      }
      const sorted = [...(ties.get(slot) ?? [])].sort(
        (a, b) => places.get(a.other) - places.get(b.other) || sign * (a.otherOffset - b.otherOffset),
      );
      const medians = sorted.slice((sorted.length - 1) >> 1, (sorted.length >> 1) + 1);
      const limit = places.get(nextLane) ?? Infinity;
      const chosen = medians.find(({ other }) => taken < places.get(other) && places.get(other) < limit);
      if (chosen) {
        const { column, shift } = seats.get(chosen.other);
        seats.set(slot, { column, shift: shift + sign * (chosen.otherOffset - chosen.offset) });
        taken = places.get(chosen.other);
      } else {
        seats.set(slot, { column: { x: 0, waiting: 0, clearances: new Map() }, shift: 0 });
      }
    }
    places = positions(slots);
  }
  return seats;
}

// Pushes each column clear of those on its left, and then closes the slack on its right.
function packColumns(rows, seats) {
  for (const [left, right] of rows.flatMap(({ slots }) => pairs(slots))) {
    const [seat, other] = [seats.get(left), seats.get(right)];
    const least = seat.shift - other.shift + separation(left, right);
    const { clearances } = seat.column;
    if (!clearances.has(other.column)) other.column.waiting += 1;
    clearances.set(other.column, Math.max(least, clearances.get(other.column) ?? least));
  }
  const columns = new Set([...seats.values()].map(({ column }) => column));
  const order = [...columns].filter((column) => !column.waiting);
  for (const column of order) {
    for (const [next, least] of column.clearances) {
      next.x = Math.max(next.x, column.x + least);
      if (!--next.waiting) order.push(next);
    }
  }
  for (const column of order.reverse().filter(({ clearances }) => clearances.size)) {
    column.x = Math.min(...[...column.clearances].map(([next, least]) => next.x - least));
  }
}
