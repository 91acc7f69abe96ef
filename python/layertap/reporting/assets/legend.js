// A legend of the styles of output/styles.py. It is not part of any plot, so it takes no room from one, and can serve many.

const MARKER_PATHS = {
  circle: "M10.5 7a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
  square: "M11 3h8v8h-8z",
  diamond: "M15 1.5l5.5 5.5l-5.5 5.5l-5.5-5.5z",
};

const dashesOf = (style, lineWidth) => style.dashes.map((length) => `${length * lineWidth}px`).join(",");
const lineWidthOf = (style) => (style.marker ? 2 : 1.5);

function swatchOf(style) {
  function shape(tag, attributes) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  }
  const [left, width] = style.dashes ? [0, 30] : [8, 14];
  const swatch = shape("svg", { class: "swatch", width, height: 14, viewBox: `${left} 0 ${width} 14`, "aria-hidden": true });
  if (style.dashes) {
    const stroke = { stroke: style.colour, "stroke-width": lineWidthOf(style) };
    swatch.append(shape("path", { d: "M0 7h30", ...stroke, "stroke-dasharray": dashesOf(style, lineWidthOf(style)) }));
  }
  if (style.marker) swatch.append(shape("path", { d: MARKER_PATHS[style.marker], fill: style.colour }));
  return swatch;
}

// Return the legend's element, and a function that says whether a style is shown. `redraw` is called after a change.
function legendOf(styles, redraw) {
  let hidden = new Set();

  // Show one entry alone, or all of them again if it was alone. With Shift, hide or show only that one.
  function choose(entry, event) {
    const others = indicesOf(styles).filter((other) => other !== entry);
    const isAlone = !hidden.has(entry) && hidden.size === others.length;
    if (!event.shiftKey) hidden = new Set(isAlone ? [] : others);
    else if (!hidden.delete(entry)) hidden.add(entry);
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", !hidden.has(index)));
    event.preventDefault();
    redraw();
  }

  const buttons = styles.map((style, entry) => {
    const properties = { title: "Show this alone. With Shift, hide it", onclick: (event) => choose(entry, event) };
    properties.onkeydown = (event) => void (event.key === "Enter" && choose(entry, event)); // Firefox's click would lose Shift.
    const button = element("button", properties, swatchOf(style), style.name);
    button.setAttribute("aria-pressed", true);
    return button;
  });
  return {
    node: element("div", { className: "legend", role: "group", ariaLabel: "Legend" }, ...buttons),
    shows: (style) => !hidden.has(styles.findIndex(({ name, colour }) => name === style.name && colour === style.colour)),
  };
}
