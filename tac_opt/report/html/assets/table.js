// The op table: searched in full, and shown a page at a time.

const ROWS = 50;

class OpTable {
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.all = range(0, ops.index.length);
    for (const id of ["search", "order", "differing"]) {
      byId(id).addEventListener("input", () => this.filter());
    }
    byId("search").addEventListener("keydown", (event) => {
      if (event.key === "Enter" && this.matches.length) onSelect(this.matches[this.first]);
    });
    byId("previous").addEventListener("click", () => this.showFrom(this.first - ROWS));
    byId("next").addEventListener("click", () => this.showFrom(this.first + ROWS));
  }

  compareWith(baseline) {
    this.baseline = baseline;
    byId("baseline-column").textContent = `Under ${baseline.name}`;
    this.filter();
  }

  select(op) {
    this.selected = op;
    for (const row of byId("ops").tBodies[0].rows) {
      row.classList.toggle("selected", Number(row.dataset.op) === op);
    }
  }

  functionName(op) {
    return report.plan.groups[report.plan.groupOf[op]].name;
  }

  differs(op) {
    return deviceOf(report.plan, op) !== deviceOf(this.baseline, op);
  }

  searchedText(op) {
    this.texts ??= this.all.map((each) =>
      [opLabel(each), ops.name[each], this.functionName(each), opReason(each)].join(" ").toLowerCase(),
    );
    return this.texts[op];
  }

  filter() {
    const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
    const onlyDiffering = byId("differing").checked;
    this.matches = this.all.filter(
      (op) =>
        (!onlyDiffering || this.differs(op)) &&
        words.every((word) => this.searchedText(op).includes(word)),
    );
    if (byId("order").value === "cost") this.matches.sort((a, b) => ops.cost[b] - ops.cost[a]);
    else if (words.length) this.putDirectMatchesFirst(words);
    this.showFrom(0);
  }

  // A search for "add" means the op before it means a reason with that word.
  putDirectMatchesFirst(words) {
    const ranks = [[], [], []];
    for (const op of this.matches) {
      const [label, name] = [opLabel(op).toLowerCase(), ops.name[op].toLowerCase()];
      if (words.every((word) => label.includes(word))) ranks[0].push(op);
      else ranks[words.every((word) => `${label} ${name}`.includes(word)) ? 1 : 2].push(op);
    }
    this.matches = ranks.flat();
  }

  showFrom(first) {
    this.first = first;
    const shown = this.matches.slice(first, first + ROWS);
    const stop = first + shown.length;
    byId("ops").tBodies[0].replaceChildren(...shown.map((op) => this.row(op)));
    byId("matches").textContent = shown.length
      ? `${whole(first + 1)}–${whole(stop)} of ${plural(this.matches.length, "op")}`
      : "No ops";
    byId("previous").disabled = first === 0;
    byId("next").disabled = stop === this.matches.length;
    this.select(this.selected);
  }

  row(op) {
    const jump = html("button", { title: "Show in the graph" }, opLabel(op));
    jump.addEventListener("click", () => this.onSelect(op));
    const elsewhere = deviceChip(deviceOf(this.baseline, op));
    return html(
      "tr",
      { "data-op": op },
      html("td", {}, jump),
      html("td", { class: "name", title: ops.name[op] }, html("div", {}, ops.name[op])),
      html("td", {}, deviceChip(deviceOf(report.plan, op))),
      html("td", { class: this.differs(op) ? "differs" : "" }, elsewhere),
      html("td", { class: "function" }, this.functionName(op)),
      html("td", { class: "number" }, amount(ops.cost[op])),
      html("td", { class: "reason" }, opReason(op)),
    );
  }
}
