// Reads what is typed in the search box. A device's name is a filter, and not a word to look for.

const refusedOps = new Map(report.devices.map((device) => [device, new Set(device.refuses)]));
const searchedTexts = [];

const runsOn = (device) => ({
  words: `on the ${device.name}`,
  holds: (op) => deviceOf(report.plan, op) === device,
});
const refusedBy = (device) => ({
  words: `refused by the ${device.name}`,
  holds: (op) => refusedOps.get(device).has(op),
});

const isAt = (place) => ({
  words: `numbered ${place}`,
  holds: (op) => [`${ops.index[op]}`, `${ops.subgraph[op]}:${ops.index[op]}`].includes(place),
});

function searchedText(op) {
  const parts = () => [opLabel(op), ops.name[op], groupOf(report.plan, op).name, opReason(op)];
  return (searchedTexts[op] ??= parts().join(" ").toLowerCase());
}

// Returns the filters by device, and the texts that an op must contain.
function parseSearch(query) {
  // A device's name has no character that is special in a pattern.
  const names = report.devices.map(({ name }) => name.toLowerCase());
  const anyName = names.join("|");
  const forms = [
    `"(?<quoted>[^"]+)"`,
    `op #?(?<place>[0-9]+(?::[0-9]+)?)`,
    `(?:the )?(?<refuses>${anyName}) refus(?:es|ed|als?)`,
    `refused by (?:the )?(?<refusedBy>${anyName})`,
    `(?<inReason>the (?:${anyName}),?)`, // as in "faster on the GPU"
    `(?:on )?(?<runs>${anyName})`,
    `(?<word>[^ ]+)`,
  ];
  const terms = query.toLowerCase().replace(/\s+/g, " ").matchAll(`(?:${forms.join("|")})(?= |$)`);
  const named = (name) => report.devices[names.indexOf(name)];
  const [filters, texts] = [[], []];
  for (const { groups } of terms) {
    const refuser = groups.refuses ?? groups.refusedBy;
    if (refuser) filters.push(refusedBy(named(refuser)));
    else if (groups.place) filters.push(isAt(groups.place));
    else if (groups.runs) filters.push(runsOn(named(groups.runs)));
    else texts.push(groups.quoted ?? groups.inReason ?? groups.word);
  }
  return { filters, texts };
}

// A search for "add" means the op before it means a name or a reason with that word.
function directMatchesFirst(matches, texts) {
  const ranks = [[], [], []];
  for (const op of matches) {
    const [label, name] = [opLabel(op).toLowerCase(), ops.name[op].toLowerCase()];
    if (texts.every((text) => label.includes(text))) ranks[0].push(op);
    else ranks[texts.every((text) => `${label} ${name}`.includes(text)) ? 1 : 2].push(op);
  }
  return ranks.flat();
}
