// What is said of the selected op, and of who calls the chosen subgraph.

const LISTED_CALLERS = 8;

// The name comes last, as it may be longer than the room for all the rest.
function showDetails(op, baseline, openSubgraph) {
  byId("selection").hidden = op === null;
  if (op === null) return;
  const place = (placement) => [deviceChip(deviceOf(placement, op)), ` in ${groupOf(placement, op).name}`];
  const facts = [
    html("strong", {}, opLabel(op)),
    html("span", {}, ...place(report.plan)),
    html("span", {}, `${amount(ops.cost[op])} ${report.unit}`),
    html("span", { class: "muted" }, `under ${baseline.name}: `, ...place(baseline)),
  ];
  byId("details").replaceChildren(
    html("p", { class: "facts" }, ...facts),
    html("p", { class: "shapes" }, phrases[ops.shapes[op]]),
    html("p", { class: "reason" }, opReason(op)),
    ...callLinks(op, openSubgraph),
    html("p", { class: "name muted" }, shorten(ops.name[op], 2 * NAME_LENGTH)),
  );
  byId("details").scrollTop = 0;
}

function showCallers(subgraph, jumpToOp) {
  const calls = Object.entries(report.calls).flatMap(([op, made]) =>
    made.filter((call) => call.subgraph === subgraph).map(({ role }) => [Number(op), role]),
  );
  const links = calls
    .slice(0, LISTED_CALLERS)
    .map(([op, role]) => pageLink(`${opLabel(op)} (${role})`, () => jumpToOp(op)));
  const rest = calls.length > links.length ? `and ${whole(calls.length - links.length)} more` : "";
  byId("callers").hidden = !calls.length;
  byId("callers").replaceChildren("Called by", ...links, rest);
}
