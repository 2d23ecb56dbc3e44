// Keeps the controls' values and the selected op in the history entry, for Back and for a reload.
// The browser's own restoring is turned off, because it comes after the page is drawn and raises no event.

const controls = [...document.querySelectorAll("input, select")];
const settingOf = (control) => (control.type === "checkbox" ? "checked" : "value");

// With `isNewEntry`, Back returns to the state before.
function saveState(selected, isNewEntry = false) {
  const values = controls.map((control) => [control.id, control[settingOf(control)]]);
  try {
    history[isNewEntry ? "pushState" : "replaceState"]({ ...Object.fromEntries(values), selected }, "");
  } catch {
    // A browser may ration these calls. The page then comes back as it was a moment earlier.
  }
}

// Returns the op that was selected, or null.
function restoreState() {
  for (const control of controls) {
    const value = history.state?.[control.id];
    // The file may have been written anew since, with other choices.
    const isOffered = !control.options || [...control.options].some((each) => each.value === value);
    if (value !== undefined && isOffered) control[settingOf(control)] = value;
  }
  const selected = history.state?.selected;
  return ops.subgraph[selected] === Number(byId("subgraph").value) ? selected : null;
}

async function copyCode(button) {
  getSelection().selectAllChildren(button.nextElementSibling);
  try {
    await navigator.clipboard.writeText(button.nextElementSibling.textContent);
    button.textContent = "Copied";
  } catch {
    // A page from a plain HTTP server has no clipboard.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}
