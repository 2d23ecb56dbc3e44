// Connects the controls, the two panes and the op table.

const planPane = new Pane(byId("plan-pane"), selectOp);
const baselinePane = new Pane(byId("baseline-pane"), selectOp);
const panes = [planPane, baselinePane];
const opTable = new OpTable(jumpToOp, openSubgraph);
let selectedOp = null;

const chosenSubgraph = () => Number(byId("subgraph").value);
const chosenBaseline = () => report.baselines[byId("baseline").value];

function showSubgraph() {
  showSelection(null);
  showCallers(chosenSubgraph(), jumpToOp);
  planPane.show(report.plan, chosenBaseline(), chosenSubgraph());
  showBaseline();
}

function showBaseline() {
  for (const card of document.querySelectorAll("[data-saving]")) {
    card.hidden = card.dataset.saving !== chosenBaseline().name;
  }
  baselinePane.show(chosenBaseline(), report.plan, chosenSubgraph());
  opTable.show(chosenBaseline(), chosenSubgraph());
}

function selectOp(op) {
  showSelection(op);
  saveState(op);
}

function showSelection(op) {
  selectedOp = op;
  showDetails(op, chosenBaseline(), openSubgraph);
  for (const part of [...panes, opTable]) part.select(op);
}

function chooseSubgraph(subgraph) {
  byId("subgraph").value = subgraph;
  showSubgraph();
  saveState(null, true);
}

function showSavedState() {
  const op = restoreState();
  showSubgraph();
  selectOp(op);
}

function openSubgraph(subgraph) {
  byId("everywhere").checked = false;
  chooseSubgraph(subgraph);
  byId("graph").scrollIntoView();
  planPane.viewport.frame.focus({ preventScroll: true });
}

function jumpToOp(op) {
  if (ops.subgraph[op] !== chosenSubgraph()) chooseSubgraph(ops.subgraph[op]);
  byId("graph").scrollIntoView();
  selectOp(op);
  planPane.focus(`op${op}`);
  for (const pane of panes) pane.viewport.closeUp(pane.drawn.get(`op${op}`));
}

report.subgraphs.forEach(({ start, stop }, value) => {
  const label = `${subgraphLabel(value)} (${plural(stop - start, "op")})`;
  byId("subgraph").append(html("option", { value }, label));
});
byId("subgraph").addEventListener("change", () => {
  byId("everywhere").checked = false;
  chooseSubgraph(chosenSubgraph());
});
byId("baseline").addEventListener("change", () => {
  planPane.compareWith(chosenBaseline());
  showBaseline();
  selectOp(selectedOp);
});
byId("open-all").addEventListener("click", () => panes.forEach((pane) => pane.setAllOpen(true)));
byId("close-all").addEventListener("click", () => panes.forEach((pane) => pane.setAllOpen(false)));
byId("deselect").addEventListener("click", () => {
  const node = planPane.drawn.get(`op${selectedOp}`);
  selectOp(null);
  // The focus would otherwise be lost with the button.
  if (planPane.viewport.exposed) node?.element.focus({ preventScroll: true });
});
// A change of subgraph gets an entry of its own.
document.addEventListener("input", ({ target }) => target.id === "subgraph" || saveState(selectedOp));
addEventListener("popstate", showSavedState);
for (const button of document.querySelectorAll("button.copy")) {
  button.addEventListener("click", () => copyCode(button));
}
for (const link of document.querySelectorAll("a[data-place]")) {
  const [subgraph, index] = link.dataset.place.split(":").map(Number);
  link.addEventListener("click", (event) => {
    event.preventDefault();
    jumpToOp(ops.index.indexOf(index, report.subgraphs[subgraph].start));
  });
}
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search")) return;
  event.preventDefault();
  byId("search").select();
  byId("search").focus();
});

showSavedState();
