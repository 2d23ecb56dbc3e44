// The op table: searched in full, and shown a page at a time.

const ROWS = 50;
const NAME_LENGTH = 64;

// A long name keeps all its text, and shows its end until its op is selected.
function clippedName(name) {
  const letters = [...name];
  if (letters.length <= NAME_LENGTH) return [name];
  const [start, end] = [letters.slice(0, -NAME_LENGTH), letters.slice(-NAME_LENGTH)];
  return [html("span", { class: "clipped" }, html("span", {}, start.join(""))), end.join("")];
}

class OpTable {
  constructor(onSelect, openSubgraph) {
    this.onSelect = onSelect;
    this.openSubgraph = openSubgraph;
    this.all = range(0, ops.index.length);
    for (const id of ["search", "device", "refuser", "order", "differing", "everywhere"]) {
      byId(id).addEventListener("input", () => this.filter());
    }
    byId("search").addEventListener("keydown", (event) => {
      const op = this.matches[this.first] ?? this.elsewhere[0];
      if (event.key !== "Enter" || op === undefined) return;
      event.preventDefault();
      onSelect(op);
    });
    byId("previous").addEventListener("click", () => this.showFrom(this.first - ROWS));
    byId("next").addEventListener("click", () => this.showFrom(this.first + ROWS));
  }

  show(baseline, subgraph) {
    const isSame = baseline === this.baseline && byId("everywhere").checked;
    [this.baseline, this.subgraph] = [baseline, subgraph];
    byId("baseline-column").textContent = `Under ${baseline.name}`;
    // A jump from a list of all subgraphs leaves that list on its page.
    if (!isSame) this.filter();
  }

  select(op) {
    this.selected = op;
    for (const row of byId("ops").tBodies[0].rows) {
      row.classList.toggle("selected", Number(row.dataset.op) === op);
    }
  }

  filter() {
    const { filters, texts } = parseSearch(byId("search").value);
    const [device, refuser] = ["device", "refuser"].map((id) => report.devices[byId(id).value]);
    if (device) filters.push(runsOn(device));
    if (refuser) filters.push(refusedBy(refuser));
    const onlyDiffering = byId("differing").checked;
    let found = this.all.filter(
      (op) =>
        (!onlyDiffering || differs(report.plan, this.baseline, op)) &&
        filters.every(({ holds }) => holds(op)) &&
        texts.every((text) => searchedText(op).includes(text)),
    );
    if (byId("order").value === "cost") found.sort((a, b) => ops.cost[b] - ops.cost[a]);
    else if (texts.length) found = directMatchesFirst(found, texts);
    const isEverywhere = byId("everywhere").checked;
    const listed = grouped(found, (op) => isEverywhere || ops.subgraph[op] === this.subgraph);
    [this.matches, this.elsewhere] = [listed.get(true) ?? [], listed.get(false) ?? []];
    const conditions = new Set(filters.map(({ words }) => words));
    if (!isEverywhere && report.subgraphs.length > 1) conditions.add(`in subgraph ${this.subgraph}`);
    this.conditions = [...conditions].join(", ");
    this.showFrom(0);
  }

  showFrom(first) {
    this.first = first;
    const shown = this.matches.slice(first, first + ROWS);
    const stop = first + shown.length;
    byId("ops").tBodies[0].replaceChildren(...shown.map((op) => this.row(op)));
    const span = `${whole(first + 1)}–${whole(stop)} of ${plural(this.matches.length, "op")}`;
    const others = this.elsewhere.length ? `; ${whole(this.elsewhere.length)} in other subgraphs` : "";
    byId("matches").textContent = `${shown.length ? span : "No ops"} ${this.conditions}`.trim() + others;
    byId("previous").disabled = first === 0;
    byId("next").disabled = stop === this.matches.length;
    this.select(this.selected);
  }

  row(op) {
    const jump = html("button", { title: "Show in the graph" }, opLabel(op));
    jump.addEventListener("click", () => this.onSelect(op));
    const rival = {
      class: classes({ rival: true, differs: differs(report.plan, this.baseline, op) }),
      "data-label": this.baseline.name,
    };
    return html(
      "tr",
      { "data-op": op, class: classes({ gone: isGone(report.plan, op) }) },
      html("td", { class: "label" }, jump, ...callLinks(op, this.openSubgraph)),
      html("td", { class: "name", title: ops.name[op] }, ...clippedName(ops.name[op])),
      html("td", { class: "shapes" }, phrases[ops.shapes[op]]),
      html("td", { class: "device" }, deviceChip(deviceOf(report.plan, op))),
      html("td", rival, deviceChip(deviceOf(this.baseline, op))),
      html("td", { class: "function" }, groupOf(report.plan, op).name),
      html("td", { class: "number", "data-label": "cost" }, amount(ops.cost[op])),
      html("td", { class: "reason" }, opReason(op)),
    );
  }
}
