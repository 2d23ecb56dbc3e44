// Pan and zoom by button, key, mouse and touch. The plain wheel and a swipe up or down are left to
// the page, so that scrolling past a graph works.

const ZOOM_STEP = 1.3;
const DRAG_THRESHOLD = 4;
const PAN_STEP = 60;

function listenForGestures(viewport) {
  listenForKeys(viewport);
  listenForPointers(viewport);
  const onWheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = viewport.size;
    const turn = Math.max(-30, Math.min(30, event.deltaY));
    viewport.zoom(Math.exp(-turn / 120), event.clientX - left, event.clientY - top);
  };
  viewport.frame.addEventListener("wheel", onWheel, { passive: false });
}

function listenForKeys(viewport) {
  const buttons = viewport.pane.querySelectorAll(".zoom button");
  const actions = {
    in: () => viewport.zoom(ZOOM_STEP),
    out: () => viewport.zoom(1 / ZOOM_STEP),
    fit: () => viewport.fit(),
  };
  for (const button of buttons) button.addEventListener("click", actions[button.dataset.do]);
  const keys = {
    "+": actions.in,
    "=": actions.in,
    "-": actions.out,
    0: actions.fit,
    ArrowLeft: () => viewport.pan(PAN_STEP, 0),
    ArrowRight: () => viewport.pan(-PAN_STEP, 0),
    ArrowUp: () => viewport.pan(0, PAN_STEP),
    ArrowDown: () => viewport.pan(0, -PAN_STEP),
    Escape: () => buttons[buttons.length - 1].focus(), // past what may be hundreds of tab stops
  };
  viewport.frame.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in keys)) return;
    event.preventDefault();
    keys[event.key]();
  });
}

// The graph follows the pointers' midpoint, and scales with their spread.
function listenForPointers(viewport) {
  const { frame } = viewport;
  const pointers = new Map();
  const grip = () => {
    const all = [...pointers.values()];
    const [x, y] = [mean(all.map((p) => p.clientX)), mean(all.map((p) => p.clientY))];
    return { x, y, spread: mean(all.map((p) => Math.hypot(p.clientX - x, p.clientY - y))) };
  };
  let isDragging = false;
  frame.addEventListener("pointerdown", (event) => {
    if (event.isPrimary) pointers.clear();
    if (!event.button) pointers.set(event.pointerId, event);
    isDragging = pointers.size > 1;
  });
  frame.addEventListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    if (!last || !event.buttons) return;
    const [across, down] = [event.clientX - last.clientX, event.clientY - last.clientY].map(Math.abs);
    const isSwipe = event.pointerType === "touch" && down > across;
    if (!isDragging && (isSwipe || Math.hypot(across, down) < DRAG_THRESHOLD)) return;
    isDragging = true;
    frame.setPointerCapture(event.pointerId); // which keeps the drag from ending in a click
    const before = grip();
    pointers.set(event.pointerId, event);
    const [after, { left, top }] = [grip(), viewport.size];
    viewport.pan(after.x - before.x, after.y - before.y);
    if (before.spread) viewport.zoom(after.spread / before.spread, after.x - left, after.y - top);
  });
  for (const type of ["pointerup", "pointercancel"]) {
    window.addEventListener(type, (event) => pointers.delete(event.pointerId));
  }
  // The browser would take two fingers that move up or down together for a scroll.
  const keepTwoFingers = (event) => pointers.size > 1 && event.cancelable && event.preventDefault();
  frame.addEventListener("touchmove", keepTwoFingers, { passive: false });
}
