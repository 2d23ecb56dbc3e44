// The sizes and the SVG of what a graph is made of.

const LINE_HEIGHT = 15;
const LINE_LENGTH = 32;

const ruler = document.createElement("canvas").getContext("2d");
const pageFont = getComputedStyle(document.body).fontFamily;

function textWidth(text, isTitle) {
  ruler.font = `${isTitle ? "600 12px" : "11px"} ${pageFont}`;
  return ruler.measureText(text).width;
}

function textBox(lines, hasTitle, [across, down]) {
  const width = Math.max(...lines.map((line, n) => textWidth(line, hasTitle && n === 0)));
  return { lines, hasTitle, width: width + across, height: lines.length * LINE_HEIGHT + down };
}

function rectangle({ x = 0, y = 0, width, height }, attributes) {
  return svg("rect", { x: x - width / 2, y: y - height / 2, width, height, ...attributes });
}

function drawTextBox({ x, y, width, height, lines, hasTitle }, radius, attributes) {
  const texts = lines.map((line, n) => {
    const y = (n - (lines.length - 1) / 2) * LINE_HEIGHT;
    return svg("text", { y, class: hasTitle && n === 0 ? "title" : "" }, line);
  });
  const placed = { transform: `translate(${x} ${y})`, ...attributes };
  return svg("g", placed, rectangle({ width, height }, { rx: radius }), ...texts);
}

// On a box's top right corner.
function drawBadge({ width, height }, text) {
  const badge = textBox([text], true, [9, 0]);
  const corner = { x: width / 2 + 6 - badge.width / 2, y: -height / 2 - 2 };
  return drawTextBox({ ...badge, ...corner }, LINE_HEIGHT / 2, { class: "badge" });
}

// Leaves and reaches each point vertically.
function curve(points) {
  const bends = pairs(points).map(([from, { x, y }]) => {
    const middle = (from.y + y) / 2;
    return from.x === x ? `V${y}` : `C${from.x},${middle} ${x},${middle} ${x},${y}`;
  });
  return `M${points[0].x},${points[0].y}${bends.join("")}`;
}

// The line stops where its arrowhead starts. A link that ends at a frame goes on inside it.
function drawLine({ points, from, to, isBackward }) {
  const [course, target, back] = isBackward ? [[...points].reverse(), from, 7] : [points, to, -7];
  if (!target.kind) return [svg("path", { d: curve(course) })];
  const { x, y } = course.at(-1);
  return [
    svg("path", { d: curve([...course.slice(0, -1), { x, y: y + back }]) }),
    svg("path", { d: `M${x},${y}l-4,${back}h8Z`, class: "arrow" }),
  ];
}
