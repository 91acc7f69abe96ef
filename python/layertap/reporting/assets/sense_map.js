// The sense map: one dot for each occurrence, under a layer slider and two switches.

const AXES = { x_label: "first principal component", y_label: "second principal component" };
const ARROWS = { ArrowRight: [1, 0], ArrowLeft: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const MAP_KEYS = "The arrow keys go from dot to dot, + and − zoom, 0 resets the zoom, and Shift with an arrow moves the view.";

// A row of buttons, of which one is pressed. `choose` is called with the index of the one that is clicked.
function switchOf(id, label, names, pressed, choose) {
  const buttons = names.map((name, index) => element("button", { onclick: () => choose(press(index)) }, name));
  function press(chosen) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    return chosen;
  }
  press(pressed);
  return element("div", { id, className: "switch", role: "group", ariaLabel: label }, ...buttons);
}

function shortened([before, word, after], length = 55) {
  const [left, right] = [[...before], [...after]];
  const lead = left.length > length ? `…${left.slice(-length).join("")}` : before;
  return [lead, word, right.length > length ? `${right.slice(0, length).join("")}…` : after];
}

const decimalOf = (value, places) => value.toFixed(places).replace(/^-(?=[0.]+$)/, "");

function meterOf(label, cosine) {
  const bar = element("div");
  bar.style.width = `${Math.max(0, cosine ?? 0) * 100}%`;
  const value = element("b", {}, cosine === null ? "n/a" : decimalOf(cosine, 2));
  return element("div", { className: "meter" }, label, value, element("div", { className: "track" }, bar));
}

// Quote the typical sentences of each colour.
function examplesOf(map) {
  return map.colours.map(({ name, count, typical }, group) => {
    const heading = element("p", {}, element("b", {}, name), element("span", { className: "soft" }, ` · ${count}`));
    const entry = element("div", { className: "colour" }, heading, ...typical.map((dot) => sentenceOf(shortened(map.contexts[dot]))));
    entry.style.borderColor = map.styles[group].colour;
    return entry;
  });
}

function dotsTable(map, points) {
  const rows = map.contexts.map(([before, text, after], dot) => {
    return [map.styles[map.groups[dot]].name, ...points[dot].map((value) => decimalOf(value, 4)), { before, text, after }];
  });
  return { headers: ["colour", AXES.x_label, AXES.y_label, "context"], rows, align: "<>><", notes: [] };
}

function senseMapSection({ maps, layers, variants, anisotropy, note }) {
  const state = { map: null, legend: null, zoom: null, layer: layers.length - 1, contextual: 1, variant: 0 };
  const frame = () => state.map.frames[state.variant][state.layer];
  const points = () => (state.contextual ? frame().points : frame().points.map(() => [0, 0]));
  const isShown = (dot) => state.legend.shows(state.map.styles[state.map.groups[dot]]);
  const shownDots = () => indicesOf(state.map.groups).filter(isShown);

  const plot = plotElement({ id: "map", tabIndex: 0, role: "application", ariaLabel: `The sense map. ${MAP_KEYS}` });
  const tip = mapTip(plot, describeDot);
  const values = valuesOf(() => dotsTable(state.map, points()));
  const [legendPlace, colours, meters] = ["map-legend", "colours", "meters"].map((id) => element("div", { id }));
  const noDots = element("p", { id: "no-dots", className: "soft", hidden: true }, "No dot is in view. Reset the zoom to see them.");
  const caption = noteOf("");
  const layerName = element("output");

  function describeDot(dot) {
    const { contexts, groups, styles } = state.map;
    const style = styles[groups[dot]];
    const label = state.contextual ? style.name : `All ${contexts.length} occurrences share this point.`;
    return isShown(dot) ? { point: points()[dot], style, context: contexts[dot], label } : null;
  }

  // A static vector is a single point, which a zoom could only lose. So the zoom waits for the contextual ones.
  async function drawDots() {
    const ranges = (state.contextual && state.zoom) || wholeView(state.map);
    const { groups, styles } = state.map;
    const chart = { kind: "scatter", points: points(), groups, styles, ranges, can_zoom: Boolean(state.contextual), ...AXES };
    await drawChart(plot, chart, state.legend.shows, { doubleClick: false });
    const [dots, view] = [shownDots(), viewOf(plot)];
    noDots.hidden = !dots.length || dots.some((dot) => isInView(chart.points[dot], view));
    zoomButtons.forEach((button) => (button.disabled = !state.contextual));
    tip.show();
  }

  function update(changes) {
    const { map, contextual } = Object.assign(state, changes);
    const { explained, cosine } = frame();
    const sampled = map.count > map.groups.length ? `A sample of ${map.groups.length} from ${map.count} occurrences. ` : "";
    const plane = explained === null ? "" : `The plane holds ${Math.round(100 * explained)}% of the variance. `;
    const single = "A static vector, here the mean of all occurrences, is the same in every sentence. ";
    caption.textContent = sampled + (contextual ? plane : single) + map.colours_note;
    layerName.textContent = slider.ariaValueText = `Layer ${layers[state.layer]}`;
    meters.replaceChildren(
      meterOf(`Cosine between two of “${map.word}”`, contextual ? cosine : 1),
      meterOf(`Cosine between any two ${contextual ? "rows" : "contextual rows"}`, anisotropy[state.variant][state.layer]),
    );
    values.refresh();
    return drawDots();
  }

  function showWord(index) {
    const map = maps[index];
    const legend = legendOf(map.styles, drawDots);
    legendPlace.replaceChildren(legend.node);
    colours.replaceChildren(...examplesOf(map));
    tip.choose(null);
    return update({ map, legend, zoom: null });
  }

  // Look at a part of the map, or with null at all of it.
  function look(view) {
    if (!state.contextual) return;
    state.zoom = view && !isAsWide(view, wholeView(state.map)) ? view : null;
    drawDots();
  }

  // Zoom towards the current dot, or without one towards the middle.
  function zoom(magnification) {
    const [view, dot] = [viewOf(plot), tip.chosen()];
    const hasDot = dot !== null && isShown(dot) && isInView(points()[dot], view);
    look(viewAround(hasDot ? points()[dot] : centreOf(view), view, magnification));
  }

  // Go to the next dot or the one before, and bring it into view.
  function step(forwards) {
    const [dots, from] = [shownDots(), tip.chosen() ?? -1];
    const dot = forwards ? (dots.find((one) => one > from) ?? dots[0]) : (dots.findLast((one) => one < from) ?? dots.at(-1));
    if (dot === undefined) return;
    tip.choose(dot);
    if (!isInView(points()[dot], viewOf(plot))) look(viewAround(points()[dot], viewOf(plot)));
  }

  const [zoomIn, zoomOut, reset] = [() => zoom(ZOOM_STEP), () => zoom(1 / ZOOM_STEP), () => look(null)];
  const zoomButtons = [
    element("button", { onclick: zoomIn, ariaLabel: "Zoom in", title: "Zoom in (+)" }, "+"),
    element("button", { onclick: zoomOut, ariaLabel: "Zoom out", title: "Zoom out (−)" }, "−"),
    element("button", { onclick: reset, title: "Show the whole map (0)" }, "Reset"),
  ];
  plot.onkeydown = (event) => {
    const arrow = ARROWS[event.key];
    const move = () => (event.shiftKey ? look(panned(viewOf(plot), arrow)) : step(arrow[0] > arrow[1]));
    const action = arrow ? move : { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: reset, Escape: tip.close }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return; // Those keys belong to the browser.
    event.preventDefault();
    action();
  };

  function describeFigure() {
    const details = [layerName.textContent, variants[state.variant], ...(state.contextual ? [] : ["as one static vector"])];
    const file = [state.map.file, ...details].join("-").toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-");
    return { title: [state.map.word, ...details].join(", "), captions: [note, `${report.facts[0]}. ${caption.textContent}`], file };
  }

  const slider = element("input", { id: "layer", type: "range", min: 0, max: state.layer, ariaLabel: "Layer" });
  Object.assign(slider, { value: state.layer, oninput: () => update({ layer: slider.valueAsNumber }) });
  const controls = element(
    "div",
    { className: "controls" },
    switchOf("word", "Word", maps.map(({ word }) => word), 0, showWord),
    element("label", { className: "slider" }, layerName, slider),
    switchOf("context", "Kind of vector", ["static", "contextual"], state.contextual, (contextual) => update({ contextual })),
    switchOf("variant", "Transform", variants, state.variant, (variant) => update({ variant })),
    saveButtons(plot, describeFigure),
  );
  const tools = element("div", { className: "tools" }, legendPlace, element("div", { id: "zoom", className: "switch" }, ...zoomButtons));
  const canvas = element("div", { className: "canvas" }, plot, noDots, ...tip.nodes);
  const board = element("div", { className: "board" }, tools, canvas);
  const stage = element("div", { className: "stage" }, board, element("aside", {}, colours, meters, caption));
  const subtitle = element("p", { className: "soft" }, `${note} Point at a dot, or tap it, to read its sentence.`);
  const card = element("div", { className: "card" }, controls, stage, element("p", { className: "note keys" }, MAP_KEYS), values.fold);
  return {
    section: sectionOf("Word senses", subtitle, card),
    async draw() {
      await showWord(0);
      tip.listen();
      plot.on("plotly_relayout", (change) => Object.keys(change).some((key) => key.includes("range")) && look(viewOf(plot)));
      plot.on("plotly_doubleclick", reset);
    },
  };
}
