// Connects the controls, the two panes and the op table.

const planPane = new Pane(byId("plan-pane"), selectOp);
const baselinePane = new Pane(byId("baseline-pane"), selectOp);
const panes = [planPane, baselinePane];
const opTable = new OpTable(jumpToOp);
let selectedOp = null;

const chosenSubgraph = () => Number(byId("subgraph").value);
const chosenBaseline = () => report.baselines[byId("baseline").value];

function showSubgraph() {
  selectedOp = null;
  byId("selection").hidden = true;
  opTable.select(null);
  planPane.show(report.plan, chosenSubgraph());
  baselinePane.show(chosenBaseline(), chosenSubgraph());
}

function showComparison() {
  for (const card of document.querySelectorAll("[data-saving]")) {
    card.hidden = card.dataset.saving !== chosenBaseline().name;
  }
  opTable.compareWith(chosenBaseline());
}

function selectOp(op) {
  selectedOp = op;
  const cost = `${amount(ops.cost[op])} ${report.unit}`;
  byId("selection").hidden = false;
  byId("selection").replaceChildren(
    html("strong", {}, opLabel(op)),
    ` ${ops.name[op]} · `,
    deviceChip(deviceOf(report.plan, op)),
    ` · ${cost} · ${opReason(op)}`,
  );
  for (const part of [...panes, opTable]) part.select(op);
}

function jumpToOp(op) {
  if (ops.subgraph[op] !== chosenSubgraph()) {
    byId("subgraph").value = ops.subgraph[op];
    showSubgraph();
  }
  selectOp(op);
  byId("graph").scrollIntoView();
  planPane.drawn.get(`op${op}`).element.focus({ preventScroll: true });
}

report.subgraphs.forEach(({ name, start, stop }, value) => {
  const label = `${value}: ${name || "unnamed"} (${plural(stop - start, "op")})`;
  byId("subgraph").append(html("option", { value }, label));
});
byId("subgraph").addEventListener("change", showSubgraph);
byId("baseline").addEventListener("change", () => {
  showComparison();
  baselinePane.show(chosenBaseline(), chosenSubgraph());
  if (selectedOp !== null) baselinePane.select(selectedOp);
});
byId("open-all").addEventListener("click", () => panes.forEach((pane) => pane.setAllOpen(true)));
byId("close-all").addEventListener("click", () => panes.forEach((pane) => pane.setAllOpen(false)));
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
  byId("search").focus();
});

showComparison();
showSubgraph();
