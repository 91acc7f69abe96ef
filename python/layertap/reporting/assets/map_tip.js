// The ring around the sense map's current dot, and the tip with its sentence.

const TIP_GAP = DOT_REACH + 8; // A tip must not open under the pointer, where it would catch a double click.

// `describe` returns a dot's `point`, `style`, `context` and `label`, or null if the legend hides it.
function mapTip(plot, describe) {
  let chosen = null; // the dot that was last clicked, tapped or reached by the keyboard
  let isOpen = false; // whether that dot's sentence is shown
  let hovered = null; // the dot under the pointer, which takes its place for the moment

  const ring = element("div", { id: "ring", hidden: true });
  const text = element("div");
  const closer = element("button", { ariaLabel: "Close", tabIndex: -1 }, "×");
  const tip = element("div", { id: "tip", role: "tooltip", hidden: true, onclick: close }, text, closer);

  function show() {
    const dot = hovered ?? chosen;
    const found = dot === null ? null : describe(dot);
    ring.hidden = !found || !isInView(found.point, viewOf(plot));
    tip.hidden = ring.hidden || (hovered === null && !isOpen);
    if (ring.hidden) return;
    const [x, y] = pixelsOf(found.point, plot);
    Object.assign(ring.style, { left: `${x}px`, top: `${y}px` });
    ring.replaceChildren(swatchOf(found.style)); // Other dots may cover the one in the plot.
    if (tip.hidden) return;
    tip.classList.toggle("open", isOpen && dot === chosen);
    text.replaceChildren(sentenceOf(found.context), noteOf(found.label));
    tip.style.left = 0; // Its width depends on the room to its right.
    tip.style.left = `${Math.max(4, Math.min(x - tip.offsetWidth / 2, plot.offsetWidth - tip.offsetWidth))}px`;
    tip.style.top = `${y > tip.offsetHeight + TIP_GAP ? y - tip.offsetHeight - TIP_GAP : y + TIP_GAP}px`;
  }

  function choose(dot) {
    [chosen, isOpen, hovered] = [dot, dot !== null, null];
    show();
  }

  function close() {
    [isOpen, hovered] = [false, null];
    show();
  }

  function hover(dot) {
    hovered = dot;
    show();
  }

  // Plotly's events exist once it has drawn the plot.
  function listen() {
    plot.on("plotly_hover", ({ points }) => hover(points[0].customdata));
    plot.on("plotly_unhover", () => hover(null));
    plot.on("plotly_click", ({ points }) => choose(points[0].customdata));
    plot.on("plotly_afterplot", show);
    document.addEventListener("pointerdown", ({ target }) => tip.contains(target) || close());
    document.addEventListener("focusin", ({ target }) => target === plot || tip.contains(target) || close());
  }

  return { nodes: [ring, element("div", { ariaLive: "polite" }, tip)], chosen: () => chosen, choose, close, show, listen };
}
