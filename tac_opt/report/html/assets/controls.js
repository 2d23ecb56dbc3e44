// Keeps the controls' values in the history entry, for Back and for a reload. The browser's own
// restoring is turned off, because it comes after the page is drawn and raises no event.

const controls = [...document.querySelectorAll("input, select")];
const settingOf = (control) => (control.type === "checkbox" ? "checked" : "value");

function saveControls() {
  const values = controls.map((control) => [control.id, control[settingOf(control)]]);
  try {
    history.replaceState(Object.fromEntries(values), "");
  } catch {
    // A browser may ration these calls. The page then comes back as it was a moment earlier.
  }
}

function restoreControls() {
  for (const control of controls) {
    const value = history.state?.[control.id];
    // The file may have been written anew since, with other choices.
    const isOffered = !control.options || [...control.options].some((each) => each.value === value);
    if (value !== undefined && isOffered) control[settingOf(control)] = value;
  }
}
